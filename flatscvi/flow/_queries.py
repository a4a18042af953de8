"""What a trained flow says about cells and points."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import fits_in_memory, obs_column, one_of, points, positions, whole
from flatscvi._scvi import Model
from flatscvi._time import TimeAxis
from flatscvi.flow._cells import Cells, read_labels, read_latent
from flatscvi.flow._design import Course
from flatscvi.flow._dynamics import DEFAULT_DIFFUSION, Dynamics
from flatscvi.flow._lineage import MAX_LANDMARKS, Lineage


class QueryMixin(Model):
    """Velocities, paths and populations, for :class:`~flatscvi.LatentFlowModel`.

    A time is a number in the data's unit, or a label. ``condition`` names an arm, and is needed if there are several.
    """

    axis: TimeAxis
    dynamics: Dynamics
    _lineages: dict[tuple, Lineage]

    @property
    def time_points(self) -> dict[Any, float]:
        """Each label of the time column → its time, earliest first."""
        return dict(self.axis.points)

    @property
    def conditions(self) -> list:
        """The arms. Empty without a ``condition_key``."""
        return [arm for arm in self.dynamics.design.courses if arm is not None]

    @property
    def diffusion_unit(self) -> float:
        """What ``diffusion=1`` means, as variance per latent axis and unit of time.

        It is the variance among the cells of a time point divided by the length of the time course.
        """
        return self.dynamics.diffusion_unit

    @property
    def cells(self) -> Cells:
        """The training cells, once it is sure that the data's embedding is still theirs."""
        self._require_trained()
        if self.adata is not None and self.get_setup_arg("latent_key") in self.adata.obsm:
            self._check_embedding(self.adata)
        return self.dynamics.cells

    def _check_embedding(self, adata: AnnData) -> None:
        cells, key = self.dynamics.cells, self.get_setup_arg("latent_key")
        rows = cells.rows_in(adata.obs_names)
        ours = np.flatnonzero(rows >= 0)[:: max(1, (rows >= 0).sum() // 256)]
        column = obs_column(adata, self.get_setup_arg("time_key")).iloc[rows[ours]]
        if not len(ours) or (self.axis.times_of(column) != cells.time[ours]).any():
            return  # other cells, whatever their names
        if not self.is_embedding(read_latent(adata, key)[rows[ours]], ours):
            raise ValueError(
                f"adata.obsm[{key!r}] is no longer the embedding that this flow was trained on. Restore it, or set up "
                "and train a new flow. To evaluate other points, pass them as `z`."
            )

    def is_embedding(self, z: np.ndarray, rows: np.ndarray) -> bool:
        """Return whether ``z`` is the embedding of these training cells, up to differences between machines."""
        known = self.dynamics.cells.z[rows]
        return z.shape == known.shape and bool(np.abs(z - known).max() < 0.02 * self.dynamics.scale)

    def _course(self, condition: Any) -> Course:
        self._require_trained()
        return self.dynamics.design.course(condition)

    def _points(self, z: Any) -> np.ndarray:
        return points(z, self.dynamics.cells.z.shape[1])

    def _per_cell(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        adata: AnnData | None,
        indices: Any,
        z: Any,
        time: Any,
        condition: Any,
    ) -> np.ndarray:
        """Evaluate at cells, each at its own time and in its own arm unless told otherwise, or at bare points."""
        if z is not None:
            if adata is not None or indices is not None or time is None:
                raise ValueError("Give either cells (`adata`, `indices`), or points `z` with their `time`.")
            z, labels = self._points(z), self._course(condition).condition
        else:
            z, own_times, labels = self._read(adata, indices)
        if time is not None:
            asked = np.atleast_1d(np.asarray(time, dtype=object))
            if len(asked) not in (1, len(z)):
                raise ValueError(f"`time` must be one time, or one for each of the {len(z)} cells.")
            codes, distinct = pd.factorize(asked, use_na_sentinel=False)
            own_times = np.array([self.axis.resolve(t) for t in distinct])[codes]
        return self.evaluate(function, z, own_times, labels, condition)

    def evaluate(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        z: np.ndarray,
        times: Any,
        labels: Any,
        condition: Any,
    ) -> np.ndarray:
        """Apply ``function(z, course, time)`` to points, each at its time, in its label's arm or ``condition``."""
        if condition is not None:
            labels = self._course(condition).condition
        arms, names = pd.factorize(np.broadcast_to(np.asarray(labels, dtype=object), len(z)))
        table = pd.DataFrame({"time": np.broadcast_to(times, len(z)), "arm": arms})
        rows_by_key = table.groupby(["time", "arm"]).indices
        results = []
        for (t, arm), rows in rows_by_key.items():
            courses = self.dynamics.design.courses_of(names[arm] if arm >= 0 else None, t)
            results.append(np.mean([function(z[rows], course, t) for course in courses], axis=0))
        return np.concatenate(results)[np.argsort(np.concatenate(list(rows_by_key.values())))]

    def _read(self, adata: AnnData | None, indices: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cells = self.cells
        adata = self.adata if adata is None else adata
        if adata is None or (adata is self.adata and self.get_setup_arg("latent_key") not in adata.obsm):
            rows = positions(indices, cells.index)
            return cells.z[rows], cells.time[rows], cells.condition[rows]
        self._check_embedding(adata)
        keys, rows = self.registry_["setup_args"], positions(indices, adata.obs_names)
        labels = read_labels(adata, keys["condition_key"], allow_missing=True)[rows]
        for label in set(labels) - {None} - set(cells.condition):
            one_of(f"obs[{keys['condition_key']!r}]", label, self.conditions)
        times = self.axis.times_of(obs_column(adata, keys["time_key"]).iloc[rows])
        return self._points(read_latent(adata, keys["latent_key"])[rows]), times, labels

    def get_velocity(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        *,
        z: Any = None,
        time: Any = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Return velocities, cells × d, in latent units per unit of time.

        A velocity is the displacement along the cell's path over the intervals that touch its time, each widened to
        at least the typical gap between time points, divided by their length. A pre-treatment cell's is the mean
        over the arms.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's data.
        z
            Latent points instead of cells. They need a ``time``.
        time, condition
            Use this time (one, or one for each cell) and arm instead of the cells' own.
        """
        return self._per_cell(self.dynamics.velocity, adata, indices, z, time, condition)

    def get_growth_rate(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        *,
        z: Any = None,
        time: Any = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Return each cell's fitted log growth per unit of time, over the interval that follows it (or the last one).

        Snapshots show only which cells outgrow the others. The overall level comes from the prior; without one, the
        population's size counts as constant, and rates compare only within an interval. Arguments are as for
        :meth:`get_velocity`.
        """
        if self.module.growth is None:
            raise ValueError("A balanced flow has no growth. Pass `unbalanced=True`, or set up with a `growth_key`.")
        return self._per_cell(self.dynamics.growth_rate, adata, indices, z, time, condition)

    def transport(
        self,
        z: Any,
        start_time: Any,
        end_time: Any,
        condition: Any = None,
        diffusion: float = 0.0,
        seed: int | None = 0,
    ) -> np.ndarray:
        """Return where latent points at ``start_time`` are at ``end_time``, which may be earlier.

        Parameters
        ----------
        z
            Latent points, cells × d.
        start_time, end_time
            Any times within the observed range.
        condition
            The arm to move in. It need not be the cells' own: that asks what they would have done there.
        diffusion
            Noise along the paths, in :attr:`diffusion_unit`. It gives a cell many futures and keeps the population
            at each time. Snapshots cannot determine it, so it is an assumption.
        seed
            Seed of that noise.
        """
        return self.get_trajectories(z, [start_time, end_time], condition, diffusion, seed)[1].reshape(np.shape(z))

    def get_trajectories(
        self, z: Any, times: Sequence[Any], condition: Any = None, diffusion: float = 0.0, seed: int | None = 0
    ) -> np.ndarray:
        """Return the paths, times × cells × d, of points that are at ``z`` at ``times[0]``. See :meth:`transport`."""
        course, z, rng = self._course(condition), self._points(z), np.random.default_rng(seed)
        if np.ndim(times) != 1 or not len(times):
            raise ValueError("`times` must be a list of times, the first of which is that of `z`.")
        stops = [course.check(self.axis.resolve(time)) for time in times]
        fits_in_memory((len(stops), *z.shape), 8, "Follow fewer cells, or ask for fewer times.")
        paths = np.empty((len(stops), *z.shape))
        paths[0] = z
        for k in range(1, len(stops)):
            paths[k] = self.dynamics.move(paths[k - 1], course, stops[k - 1], stops[k], diffusion, rng)
        return paths

    def sample(
        self,
        time: Any,
        n_cells: int | None = None,
        condition: Any = None,
        group: Any = None,
        start_time: Any = None,
        seed: int | np.random.Generator | None = 0,
        return_sources: bool = False,
        relatives_of: Any = None,
    ) -> Any:
        """Return the latent population at any time, cells × d.

        Observed cells are pushed forward from the time point before and backward from the one after, in shares
        weighted by nearness, and drawn in proportion to their growth on the way.

        Parameters
        ----------
        time
            Any time within the observed range.
        n_cells
            By default about as many as the neighbouring time points have.
        condition, group
            An arm, and one of the ``couple_within`` groups.
        start_time
            Push this time point's cells only.
        seed
            Seed of the draw.
        return_sources
            Also return the position, among the training cells, of the cell that each comes from.
        relatives_of
            Push these training cells only (names, positions or a mask): their descendants or ancestors at ``time``.
        """
        course, cells = self._course(condition), self.dynamics.cells
        if group is not None:
            one_of("group", group, sorted(set(cells.group), key=str), "Groups are those of `couple_within`.")
        if n_cells is not None:
            fits_in_memory((whole("n_cells", n_cells), cells.z.shape[1]), 32, "Ask for fewer cells at a time.")
        start = None if start_time is None else self.axis.resolve(start_time)
        time, everyone = course.check(self.axis.resolve(time)), np.arange(len(cells.z))
        chosen = np.isin(everyone, positions(relatives_of, cells.index))
        shares = self.dynamics.sources(course, time, start, None if relatives_of is None else chosen)
        eligible = chosen if group is None else chosen & (cells.group == group)
        z, sources = self.dynamics.population(course, time, shares, eligible, n_cells, np.random.default_rng(seed))
        return (z, sources) if return_sources else z

    def get_lineage(
        self,
        condition: Any = None,
        diffusion: float = DEFAULT_DIFFUSION,
        seed: int | None = 0,
        max_landmarks: int = MAX_LANDMARKS,
    ) -> Lineage:
        """Return one arm's sparse couplings, on which the fate tools of :mod:`flatscvi.tl` are built.

        They are kept until the flow is trained again, so that a series of questions pays for them once.
        """
        course = self._course(condition)
        key = (course.condition, diffusion, seed, max_landmarks)
        if seed is None or key not in self._lineages:
            self._lineages = {k: kept for k, kept in self._lineages.items() if k[0] != course.condition}
            self._lineages[key] = Lineage(self.dynamics, course, diffusion, seed, max_landmarks)
        return self._lineages[key]

    def _after_training(self) -> None:
        self._lineages = {}
