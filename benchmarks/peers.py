"""What flatscvi is compared with, written as its users would write it."""

from collections.abc import Iterator

import numpy as np
import torch


def torchcfm_training(z: np.ndarray, time: np.ndarray, batch_size: int = 256) -> Iterator:
    """Run the loop of torchcfm's single-cell tutorial: exact OT on a mini-batch for every interval, at every step.

    Yields, after each step, a function that pushes points from one time to another.
    """
    from torchcfm.conditional_flow_matching import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models import MLP
    from torchdiffeq import odeint

    times, device = np.unique(time), "cuda" if torch.cuda.is_available() else "cpu"
    populations = [torch.tensor(z[time == t], dtype=torch.float32, device=device) for t in times]
    matcher, network = ExactOptimalTransportConditionalFlowMatcher(sigma=0.1), MLP(z.shape[1], w=64, time_varying=True)
    optimizer = torch.optim.Adam(network.to(device).parameters(), 1e-3)

    @torch.no_grad()
    def push(points, start, end):
        def field(t, x):
            return network(torch.cat([x, t.expand(len(x), 1)], dim=1))

        x, span = (torch.tensor(values, dtype=torch.float32, device=device) for values in (points, [start, end]))
        return odeint(field, x, span, rtol=1e-4, atol=1e-4)[1].cpu().numpy()

    while True:
        inputs, targets = [], []
        for k, gap in enumerate(np.diff(times).tolist()):
            x0, x1 = (cells[torch.randint(len(cells), (batch_size,))] for cells in populations[k : k + 2])
            s, x, u = matcher.sample_location_and_conditional_flow(x0, x1)
            inputs.append(torch.cat([x, float(times[k]) + gap * s[:, None]], dim=1))
            targets.append(u / gap)
        optimizer.zero_grad()
        (network(torch.cat(inputs)) - torch.cat(targets)).square().mean().backward()
        optimizer.step()
        yield push


def use_autodiff_penalty(module) -> None:
    """Make a FlatVAE take its penalty as the paper's algorithm does: by automatic differentiation, at every cell."""

    def penalty(u, batch, n_points):
        context, theta = module.reference_covariates(1), module.px_r.exp()

        def mean(z):
            return (module.library_size * module.proportions(z[None], context)[0],) * 2

        jacobian, mu = torch.func.vmap(torch.func.jacfwd(mean, has_aux=True))(u * module.scale)
        metric = jacobian.mT @ (jacobian * (theta / (mu * (mu + theta)))[..., None])
        return (metric / module.log_alpha.exp() - torch.eye(u.shape[1], device=u.device)).square().sum() / len(u)

    module.flatness_penalty = penalty
