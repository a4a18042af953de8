"""The constants that change what a trained flow answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """They are saved with each flow, so that a new default here changes only flows that are made after it."""

    score_noise: float = 0.1  # a population has no score until it is blurred
    min_steps: int = 12  # of a stochastic path over a whole interval
    tolerance: float = 1e-5  # of the ODE solver
    velocity_tolerance: float = 1e-3  # the same, for a velocity, whose errors don't add up along a path
    thin_cells: int = 100  # under which a population's shape is mostly sampling noise
    min_pool: int = 2000  # cells among which a population is drawn by growth
    widest_pace: float = 0.25  # the variance of a cell's fraction of an interval, over s(1 − s)
    damping: float = 0.5  # the mean speed over one typical gap beyond the last time point, over the last speed

    # Fates
    diffusion: float = 0.25
    least_blur: float = 0.25  # of a step, as a share of the squared distance between neighbouring cells
    sinkhorn_rounds: int = 50
    negligible: float = 0.0001  # an entry's share of both its row and its column, under which it is dropped
    cell_neighbours: int = 10  # landmarks that stand for another cell

    # Landmarks
    plan_entries: int = 8_000_000  # in all of an arm's plans, which bounds their time and memory
    min_landmarks: int = 250
    max_landmarks: int = 1500
    pilots: int = 256  # random cells, from which the density is judged
    pilot_rank: int = 4  # which nearest pilot counts: one or two must not make a rare type look common
    regions: int = 32  # over which landmarks are spread evenly
    min_group_cells: int = 5  # at a time point, for a group to count as seen there

    # Islands
    max_parts: int = 30
    part_cells: int = 6
    separation: float = 4.0  # in standard deviations; the halves of one even population are up to √12 apart
    bridge: float = 0.65  # the least density between two pieces that touch, over the thinner one's
    bridge_cells: int = 20  # over which that density is measured
    prior_cells: int = 10  # that a typical part's spread counts for, in estimating a piece's
    prior_spread: float = 2.0  # a piece's variance is expected to be this many times a part's
    least_spread: float = 0.1  # of a part, as a share of the time point's variance

    # Routes
    price_of_growth: float = 0.03  # at a `growth_penalty` of 1, as a share of the mean squared distance between cells
    reach: int = 3  # nearest cells whose mean is the distance to an island
    far_moves: float = 4.0  # a route is too long at this many squared moves of its islands,
    far_spacings: float = 2.0  # plus this many squared distances between their cells
    distinct: float = 0.75  # a route must be this much shorter than those that its islands were refused
    room: float = 1 / 3  # the part of an island's share that the other end must have room for
    n_shifts: int = 3  # tried, from none to the difference between the two ends' means
    shift_gain: float = 2.0  # how many times as well a common shift must fit as none
    least_route: float = 0.3  # as a share of the later island
    main_route: float = 0.3  # as a share of the earlier island
    least_growth: float = 0.1  # of an island that no later cell names
    least_prior: float = 0.001  # relative to the mean: a dying cell must still have somewhere to go
    widest_prior: float = 0.7  # the standard deviation of prior log growth over one interval, within an island

    # Clones
    clone_cells: int = 8  # of one clone at one time: more of them say little more
    kin_cells: int = 60_000  # barcoded cells of an arm that are used
    particles: int = 24  # landmarks that are drawn to stand for a barcoded cell
    neighbourhoods: tuple[int, ...] = (4, 16, 64, 256)  # the sizes that are tried, in cells or landmarks
    tuning_clones: int = 1000  # on which they are compared
    least_evidence: float = 6.0  # the gain in left-out log-likelihood from which clones count, at one per clone
    least_clones: float = 2.0  # near a cell, for them alone to say where it goes
    least_explained: float = 0.6  # the share of those that must not look like collisions
    trace: float = 0.02  # the weight of a fallback, so that every later cell keeps some ancestor
