"""The flat VAE on tensors."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from scvi.module import VAE
from scvi.module.base import auto_move_data
from scvi.nn import Encoder, FCLayers
from torch import Tensor, nn
from torch.distributions import Normal

from flatscvi.geometry import pullback_metric
from flatscvi.likelihoods import LIKELIHOODS, LOG_FACTORIALS, Batch, Likelihood, SparseBatch
from flatscvi.vae._decoder import Decoder
from flatscvi.vae._product import SideBySide, product_of_experts
from flatscvi.vae._sparse import is_sparse, store_by_gene, through
from flatscvi.vae._thinning import split, thinned

BATCH, LABELS = REGISTRY_KEYS.BATCH_KEY, REGISTRY_KEYS.LABELS_KEY
CATEGORICAL, CONTINUOUS = REGISTRY_KEYS.CAT_COVS_KEY, REGISTRY_KEYS.CONT_COVS_KEY
USUAL = "usual"  # among a mini-batch's covariates: the mean of the decoder's at each cell's time

THINNED_SHARE = 0.5  # of the cells, which the encoder sees at a lower depth in training
LEAST_KEPT = 0.05  # of their molecules
SPLIT_SHARE = 0.7  # of the counts that are split, which the encoder sees
HIDDEN_SHARE = 0.1  # of the cells, in which it doesn't see a modality

Covariates = dict[str, Tensor]


def _like(encoder: Encoder, n_more: int) -> Encoder:
    """Return a new encoder of the same build, with more inputs."""
    first = (encoder := deepcopy(encoder)).encoder.fc_layers[0]
    first[0] = nn.Linear(first[0].in_features + n_more, first[0].out_features)
    return encoder


class FlatVAE(VAE):
    """scVI's VAE with a smooth decoder, a pullback metric, and flat coordinates z = s · u.

    scvi-tools' marginal likelihood and importance weights assume the prior N(0, I), so ``inference`` and
    ``generative`` work in u. The methods that this class adds take z.

    Each modality has its ``sizes`` of the features, a likelihood, a library size and an encoder. The decoder is shared.
    In training, the counts of one that ``is_split`` are divided between the two.
    """

    def __init__(
        self,
        sizes: list[int],
        likelihoods: list[str],
        is_split: list[bool],
        n_continuous_cov: int,
        n_cats_per_cov: list[int],
        deeply_inject_covariates: bool,
        flatness_weight: float,
        flatness: str,
        knows_time: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            sizes[0],
            gene_likelihood="nb" if "nb" in likelihoods else "poisson",
            n_continuous_cov=n_continuous_cov,
            n_cats_per_cov=n_cats_per_cov,
            deeply_inject_covariates=deeply_inject_covariates,
            **kwargs,
        )
        self.flatness_weight, self.flatness = flatness_weight, flatness
        self.is_split = is_split
        self.likelihood_types: list[Any] = [LIKELIHOODS[name] for name in likelihoods]
        d, n_hidden, n_layers = kwargs["n_latent"], kwargs["n_hidden"], kwargs["n_layers"]
        del self.l_encoder  # library sizes are observed
        self.scales_counts = True  # whether the encoder sees them at the reference library size
        self.decoder = Decoder(
            d + n_continuous_cov,
            sizes,
            [self.n_batch, *n_cats_per_cov],
            n_layers=n_layers,
            n_hidden=n_hidden,
            inject_covariates=deeply_inject_covariates,
            has_offsets=knows_time,
        )
        # Parameters that no loss reaches must not ask for gradients, or distributed training fails.
        self.px_r = nn.Parameter(torch.ones(sum(sizes), *self.px_r.shape[1:]), requires_grad="nb" in likelihoods)  # type: ignore[has-type]
        # Not a list: scvi-tools' query mapping takes a bare number in a weight's name for its place in a layer.
        further = {f"modality_{m}": _like(self.z_encoder, size - sizes[0]) for m, size in enumerate(sizes) if m}
        self.further_encoders = nn.ModuleDict(further)
        for encoder in (self.z_encoder, *further.values()):
            store_by_gene(encoder.encoder)
        self.log_alpha = nn.Parameter(torch.zeros(()), requires_grad=flatness_weight > 0)
        self.log_scale = nn.Parameter(torch.zeros(d), requires_grad=flatness_weight > 0 and flatness == "relative")

        self.register_buffer("library_size", torch.zeros(len(sizes)).squeeze())  # the references; 0 until they are seen
        self.register_buffer("is_warm", torch.tensor(False))
        self.register_buffer("mean_metric", torch.eye(d))
        self.register_buffer("posterior_variance", torch.ones(d))  # in z, the mean over training cells
        self.register_buffer("covariate_mean", torch.zeros(n_continuous_cov))
        self.register_buffer("covariate_spread", torch.ones(n_continuous_cov))
        self.register_buffer("modal_categories", torch.zeros(2 + len(n_cats_per_cov), dtype=torch.int64))

    @property
    def scale(self) -> Tensor:
        """The per-axis scale s, of geometric mean 1."""
        return (self.log_scale - self.log_scale.mean()).exp()

    @property
    def is_frozen(self) -> bool:
        """Whether this is a reference whose weights query mapping has frozen."""
        return not self.decoder.output.weight.requires_grad

    @torch.no_grad()
    def initialise(self, batch: Batch, covariates: Covariates) -> None:
        """Set the references and starting values, from a sample of the training cells and all their covariates."""
        for part, size, bias in zip(
            batch, self.library_size.view(-1), self.decoder.split(self.decoder.output.bias), strict=True
        ):
            size.copy_(part.library_size[part.library_size > 0].quantile(0.5))
            shares = part.counts / part.library_size[part.cells, 0]
            log_means = (torch.zeros_like(bias).index_add_(0, part.genes, shares) + 0.1 / size).log()
            bias.copy_(log_means - log_means.mean())
        categories = torch.cat([covariates[key] for key in (BATCH, LABELS, CATEGORICAL) if key in covariates], dim=1)
        self.modal_categories.copy_(torch.stack([column.bincount().argmax() for column in categories.T]))
        if CONTINUOUS in covariates:
            spread, mean = torch.std_mean(covariates[CONTINUOUS], dim=0)
            self.covariate_mean.copy_(mean)
            self.covariate_spread.copy_(torch.where(spread > 0, spread, 1))
        self.match_alpha(torch.randn(64, self.n_latent, device=self.device), self.reference_covariates(64))

    @torch.no_grad()
    def match_alpha(self, z: Tensor, covariates: Covariates, n_points: int = 64) -> None:
        """Set α to the mean eigenvalue of the metric at the first of some points."""
        metric = self.metric(z[:n_points], {key: values[:n_points] for key, values in covariates.items()})
        self.log_alpha.copy_(metric.diagonal(dim1=1, dim2=2).mean().log())

    def reference_covariates(self, n_cells: int) -> Covariates:
        """Return the context of a bare z: the largest batch, modal categories and mean continuous covariates."""
        modal = self.modal_categories.expand(n_cells, -1)
        columns = {BATCH: modal[:, :1], LABELS: modal[:, 1:2], CATEGORICAL: modal[:, 2:]}
        columns[CONTINUOUS] = self.covariate_mean.expand(n_cells, -1)
        return {key: values for key, values in columns.items() if values.shape[1]}

    def _standardised(self, continuous: Tensor | None) -> Tensor | None:
        return None if continuous is None else (continuous - self.covariate_mean) / self.covariate_spread

    def with_covariates(self, values: Tensor, covariates: Covariates) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return a network's input, and its categories."""
        if CONTINUOUS in covariates:
            values = torch.cat([values, self._standardised(covariates[CONTINUOUS])], dim=-1)  # type: ignore[list-item]
        others = covariates[CATEGORICAL].split(1, dim=1) if CATEGORICAL in covariates else ()
        return values, (covariates[BATCH], *others)

    def covariate_inputs(self, covariates: Covariates) -> Tensor:
        """Return the covariates as the decoder's first layer sees them, cells × columns."""
        continuous, categories = self.with_covariates(self.px_r.new_empty(len(covariates[BATCH]), 0), covariates)
        return torch.cat([continuous, *self.decoder.one_hot(categories)], dim=1)

    @auto_move_data
    def _regular_inference(
        self, x: Tensor, batch_index: Tensor, cont_covs: Any = None, cat_covs: Any = None, n_samples: int = 1
    ) -> dict:
        given = {BATCH: batch_index, CONTINUOUS: cont_covs, CATEGORICAL: cat_covs}
        parts = self.decoder.split(x.to(self.px_r.dtype))
        mean, variance = self._posterior(parts, {key: values for key, values in given.items() if values is not None})
        qz, library = Normal(mean, variance.sqrt()), torch.stack([part.sum(dim=1) for part in parts], dim=1).log()
        draws = () if n_samples == 1 else (n_samples,)
        return {"z": qz.rsample(draws), "qz": qz, "ql": None, "library": library.expand(*draws, *library.shape)}

    def _cached_inference(self, qzm: Tensor, qzv: Tensor, **kwargs: Any) -> dict:
        return super()._cached_inference(qzm / self.scale, qzv / self.scale.square(), **kwargs)  # stored as z

    def generative(
        self,
        z: Tensor,
        library: Tensor,
        batch_index: Tensor,
        cont_covs: Tensor | None = None,
        transform_batch: Tensor | None = None,
        **kwargs: Any,
    ) -> dict:
        """Run scVI's generative model. Its ``z`` is our u."""
        continuous = self._standardised(None if cont_covs is None else cont_covs.to(self.device))
        outputs = super().generative(z, library, batch_index, continuous, transform_batch=transform_batch, **kwargs)
        types, px = self.likelihood_types, outputs["px"]
        return outputs | {"px": types[0].for_scvi(px) if len(types) == 1 else SideBySide(px, types, self.decoder.spans)}

    def likelihood(self, covariates: Covariates, modality: int = 0) -> Likelihood:
        """Return the likelihood of cells with these covariates."""
        if not (kind := self.likelihood_types[modality]).has_dispersion:
            return kind()
        log_theta = self.px_r[self.decoder.spans[modality]]
        if self.dispersion == "gene":
            return kind(log_theta)
        return kind(log_theta.T[covariates[BATCH if self.dispersion == "gene-batch" else LABELS][:, 0]])

    def draw(
        self, z: Tensor, covariates: Covariates, mean: np.ndarray, rng: np.random.Generator, modality: int = 0
    ) -> np.ndarray:
        """Draw counts around their means."""
        return self.likelihood(covariates, modality).sample(mean, rng)

    def proportions(self, z: Tensor, covariates: Covariates, modality: int = 0) -> Tensor:
        """Return softmax ρ(z), cells × a modality's features."""
        return self.decoder.logits(*self.with_covariates(z / self.scale, covariates), modality=modality).softmax(dim=-1)

    def mean_velocity(self, z: Tensor, covariates: Covariates, velocity: Tensor, modality: int = 0) -> Tensor:
        """Return dμ/dt, cells × features, of points that move at ``velocity``, at the reference library size."""
        inputs, tangents = self.with_covariates(z / self.scale, covariates), velocity[:, None] / self.scale
        logits, derivatives = self.decoder.push(*inputs, tangents, modality=modality)
        proportions, change = logits.softmax(dim=-1), derivatives[:, 0]
        return (
            self.library_size.view(-1)[modality]
            * proportions
            * (change - (proportions * change).sum(dim=-1, keepdim=True))
        )

    def isometry(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return points as φ(μ), cells × features, where the metric's lengths are Euclidean."""
        means = (size * self.proportions(z, covariates, m) for m, size in enumerate(self.library_size.view(-1)))
        return torch.cat([self.likelihood(covariates, m).isometry(mean) for m, mean in enumerate(means)], dim=-1)

    def metrics(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return modalities × cells × d × d: each one's pullback metric (Eq. 16), at its reference library size."""
        return self._metrics_at(z / self.scale, covariates, self.library_size.view(-1))

    def metric(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return their sum: Fisher information adds over independent likelihoods."""
        return self.metrics(z, covariates).sum(dim=0)

    def _metrics_at(self, u: Tensor, covariates: Covariates, library_sizes: Any) -> Tensor:
        with torch.autocast(u.device.type, enabled=False):
            axes = self.scale.reciprocal().diag()
            pushed = self.decoder.push(*self.with_covariates(u, covariates), axes, covariates.get(USUAL))
            weights = [self.likelihood(covariates, m).fisher_weights for m in range(len(library_sizes))]
            parts = zip(*map(self.decoder.split, pushed), library_sizes, weights, strict=True)
            return torch.stack([pullback_metric(*part) for part in parts])

    def _posterior(
        self, parts: Sequence[Tensor | SparseBatch], covariates: Covariates, hidden_share: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of u, from whichever modalities each cell has."""
        encoders: list[Any] = [self.z_encoder, *self.further_encoders.values()]
        experts, dtype = [], self.px_r.dtype
        for counts, encoder, size in zip(parts, encoders, self.library_size.view(-1), strict=True):
            totals = counts.totals() if isinstance(counts, SparseBatch) else counts.sum(dim=1, keepdim=True)
            # Cells are scaled to the reference, so that a shallow one doesn't look different.
            factor = size / totals.clamp_min(1e-3) if self.scales_counts else torch.ones_like(totals)
            hidden = self._hidden(encoder.encoder, counts, factor, covariates)
            variance = encoder.var_encoder(hidden).to(dtype).exp() + encoder.var_eps
            experts.append((encoder.mean_encoder(hidden).to(dtype), variance, totals > 0))
        return product_of_experts(experts, hidden_share)

    def _hidden(self, layers: FCLayers, counts: Tensor | SparseBatch, factor: Tensor, covariates: Covariates) -> Tensor:
        """Return what an encoder's layers make of log(1 + counts × each cell's factor)."""
        if isinstance(counts, SparseBatch):
            return through(layers, counts, (counts.counts * factor[:, 0].index_select(0, counts.cells)).log1p_())
        logged = (counts * factor).log1p_()
        inputs, categories = self.with_covariates(logged, covariates) if self.encode_covariates else (logged, ())
        return layers(inputs, *categories)

    def encode(self, counts: Tensor, covariates: Covariates) -> Tensor:
        """Return posterior means in z."""
        return self._posterior(self.decoder.split(counts), covariates)[0] * self.scale

    def _resequenced(self, batch: SparseBatch, modality: int) -> Tensor:
        """Return the counts, with some cells thinned as if they had been sequenced less deeply in another's batch.

        The encoder sees these and must still explain all the counts, so it learns that neither is part of a state.
        """
        # The batch is shuffled, so its first cells are random ones. Only their counts need to be gone through.
        n = int(THINNED_SHARE * len(batch.counts))
        first = batch._replace(cells=batch.cells[:n], genes=batch.genes[:n], counts=batch.counts[:n])
        size = batch.library_size
        is_thinned = torch.arange(len(size), device=size.device)[:, None] < batch.cells[n : n + 1].sum()
        log_kept, places = math.log(LEAST_KEPT) * torch.rand_like(size), first.cells
        if self.decoder.offsets:
            own = self.decoder.offset(0.0, self.with_covariates(size, batch.covariates)[1], modality)
            log_kept, places = (log_kept + own.roll(1, 0) - own).clamp_max(0), first.places(own.shape[1])
        kept = (log_kept * is_thinned).flatten().index_select(0, places).exp_()
        return torch.cat([thinned(first.counts, kept), batch.counts[n:]])

    def sparse_elbo(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean reconstruction loss, the mean KL divergence and a posterior sample of u.

        These are the terms of ``loss``, computed from the non-zero counts.
        """
        covariates, scored = batch[0].covariates, list(batch)
        seen: list[Tensor | SparseBatch] = []
        for m, (part, size) in enumerate(zip(batch, self.decoder.sizes, strict=True)):
            if self.training and self.is_split[m]:
                part, scored[m] = split(part, SPLIT_SHARE)
            if self.training:
                part = part._replace(counts=self._resequenced(part, m))
            seen.append(part if is_sparse(part, size) and not self.encode_covariates else part.dense(part.counts, size))
        mean, variance = self._posterior(seen, covariates, HIDDEN_SHARE * self.training)
        u = mean + variance.sqrt() * torch.randn_like(mean)
        logits = self.decoder.logits(*self.with_covariates(u, covariates), covariates.get(USUAL))
        with torch.autocast(u.device.type, enabled=False):
            parts = enumerate(zip(self.decoder.split(logits.to(u.dtype)), scored, strict=True))
            losses = (self.likelihood(covariates, m).negative_log_prob(*own) for m, own in parts)
            reconstruction = sum(losses, covariates[LOG_FACTORIALS].sum())
        return reconstruction / len(u), (mean.square() + variance - variance.log() - 1).sum() / (2 * len(u)), u

    def flatness_penalty(self, u: Tensor, batch: Batch, n_points: int) -> Tensor:
        """Return the penalty, before λ, at ``n_points`` places among the cells of a shuffled mini-batch."""
        n = min(n_points, len(u))
        covariates = {key: values[:n] for key, values in batch[0].covariates.items()}
        alpha, identity = self.log_alpha.exp(), torch.eye(self.n_latent, device=u.device)
        if self.flatness == "absolute":
            metric = self._metrics_at(u[:n], covariates, [part.library_size[:n] for part in batch]).sum(dim=0)
            return (metric - alpha * identity).square().sum() / n
        # Paths run between cells, so that is where the space must be flat.
        between = torch.lerp(u[:n], u.flip(0)[:n], torch.rand(n, 1, dtype=u.dtype, device=u.device))
        metric = self._metrics_at(between, covariates, self.library_size.view(-1)).sum(dim=0)
        return (metric / alpha - identity).square().sum() / n
