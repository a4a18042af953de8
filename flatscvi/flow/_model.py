"""The flow on AnnData."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data.fields import ObsmField

from flatscvi import _keys
from flatscvi._checks import as_list, fits_in_memory, modalities_of, non_negative, one_of, points, whole
from flatscvi._labels import plain_map
from flatscvi._scvi import ColumnField, ReadOnlyManager, TimeField, as_not_minified, quietly
from flatscvi._settings import Settings
from flatscvi.coupling import Couplings
from flatscvi.experiment import (
    NO_CLONE,
    Cells,
    Course,
    Dynamics,
    Experiment,
    Keys,
    check_clones,
    check_embedding,
    correction_of,
    note_looks,
    read_points,
    select,
)
from flatscvi.flow._dynamics import NetworkDynamics, check_diffusion
from flatscvi.flow._module import FlowModule
from flatscvi.flow._pairs import draw_pairs
from flatscvi.flow._population import population, source_shares
from flatscvi.flow._trainingplan import FlowTrainingPlan, default_batch_size, default_epochs
from flatscvi.lineage import Lineage
from flatscvi.training import Hardware, Model, fixed_seed

logger = logging.getLogger(_keys.LOGGER)


class LatentFlowModel(Model):
    """How cells move through a latent space, learned from snapshots by optimal-transport flow matching.

    A time is a number in the data's unit, or a label. ``condition`` names an arm, and is needed if there are several.

    Parameters
    ----------
    adata
        Data registered with :meth:`setup_anndata`.
    interpolation
        The paths between time points. ``"smooth"`` ones bend towards the time points on either side, ``"linear"``
        ones are the paper's straight lines, and a ``"spline"`` is a natural cubic through all the time points.
    sigma
        Noise around the paths (Eq. 9), as a share of the latent's standard deviation.
    unbalanced
        Let populations that don't touch change in share, be lost or be new, so that a change in what was sampled is
        not explained by movement.
    growth_penalty
        The price of a change in share that departs from the prior. Values in the hundreds approach balanced.
    n_hidden, n_layers
        Size of the velocity network.
    registry
        Passed by :meth:`load`.

    Examples
    --------
    >>> LatentFlowModel.setup_anndata(adata, time_key="day")
    >>> flow = LatentFlowModel(adata)
    >>> flow.train(enable_progress_bar=False)
    >>> adata.obsm["velocity_flatscvi"] = flow.get_velocity()
    """

    def __init__(
        self,
        adata: AnnData | None = None,
        interpolation: Literal["smooth", "linear", "spline"] = "smooth",
        sigma: float = 0.1,
        unbalanced: bool = True,
        growth_penalty: float = 0.3,
        n_hidden: int = 128,
        n_layers: int = 3,
        registry: dict | None = None,
    ) -> None:
        with as_not_minified(adata):
            super().__init__(adata, registry)
        one_of("interpolation", interpolation, ["smooth", "linear", "spline"])
        one_of("unbalanced", unbalanced, [True, False])
        if non_negative("growth_penalty", growth_penalty) < 0.01:
            raise ValueError("`growth_penalty` must be at least 0.01.")
        self._interpolation, self._relaxation = interpolation, growth_penalty if unbalanced else None
        self._network = (whole("n_hidden", n_hidden), whole("n_layers", n_layers), non_negative("sigma", sigma))
        self._model_summary_string = (
            f"LatentFlowModel with interpolation: {interpolation}, sigma: {sigma}, unbalanced: {unbalanced}, "
            f"n_hidden: {n_hidden}, n_layers: {n_layers}."
        )
        self.init_params_ = self._get_init_params(locals())
        self._keys, self._axis = Keys.among(self.registry_["setup_args"]), TimeField.saved_axis(self.registry_)
        self._grows = unbalanced or self._keys.growth_key is not None or self._keys.clone_key is not None
        self.settings_ = asdict(Settings())
        self.fitted_diffusion_: float | None = None
        self._lineages: dict[Any, tuple[Any, Lineage | None]] = {}
        if registry is None:  # a loaded model gets its cells from the file
            self.cells_ = vars(Cells.read(adata, self._keys, self._axis))

    def _get_user_attributes(self) -> list[tuple[str, Any]]:
        return [*super()._get_user_attributes(), ("cells_", self.cells_)]

    @property
    def cells_(self) -> dict[str, np.ndarray]:
        """The training cells as plain arrays. Setting them builds the networks."""
        return vars(self._experiment.cells)

    @cells_.setter
    def cells_(self, arrays: dict[str, Any]) -> None:
        arrays = {"clone": np.full(len(arrays["z"]), NO_CLONE)} | arrays  # before format 4 there were none
        cells = Cells(**{name: np.asarray(values) for name, values in arrays.items()})
        self._experiment = Experiment(self._keys, self._axis, cells)
        self._experiment.scale  # noqa: B018 (refuses an embedding with no spread)
        self.module = FlowModule(cells.z.shape[1], len(self._experiment.segments), *self._network, grows=self._grows)

    @property
    def _settings(self) -> Settings:
        return Settings(**self.settings_)

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
        """Return the data's genes, for scvi-tools' file format. The flow itself uses none."""
        return np.array([] if self.adata is None else self.adata.var_names, dtype=object)

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        time_key: str,
        latent_key: str = _keys.LATENT,
        time_map: Mapping[Any, float] | None = None,
        condition_key: str | None = None,
        couple_within: str | Sequence[str] | None = None,
        sample_key: str | None = None,
        growth_key: str | None = None,
        allow_confounded_batches: bool = False,
        clone_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Register the data. It needs no ``X``.

        Parameters
        ----------
        adata
            Cells with an embedding and a collection time, in an AnnData or a MuData.
        time_key
            ``obs`` column of times: numbers, dates, durations, or labels such as ``E14.5``, ``Day 00-03`` or ``6h``.
        latent_key
            ``obsm`` key of the embedding.
        time_map
            The time of each label, where the labels are ambiguous.
        condition_key
            ``obs`` column of treatment arms. Each has its own flow, and they may share pre-treatment cells.
        couple_within
            ``obs`` column of groups that cells cannot leave, such as donors, cell lines or sort gates. With several
            columns, a group is a combination of their labels.
        sample_key
            ``obs`` column of replicates, over which arms are compared.
        growth_key
            ``obs`` column of prior log growth per unit of time, as :func:`flatscvi.pp.growth_prior` writes.
        allow_confounded_batches
            Accept an embedding that was corrected for batches that each belong to one time point, or that has lost
            development to its batch correction.
        clone_key
            ``obs`` column of lineage barcodes, missing for cells that have none. Clones then inform who descends from
            whom, growth and :attr:`diffusion`.
        **kwargs
            Passed by ``load``.

        Notes
        -----
        It writes scvi-tools' identifier of the data, ``uns["_scvi_uuid"]``, and for the plots
        ``uns["flatscvi_latent_key"]`` and ``uns["flatscvi_looks"]``: their default embedding, axes and colours.
        """
        time_map = plain_map(time_map)
        couple_within = (
            couple_within if couple_within is None or isinstance(couple_within, str) else list(couple_within)
        )
        setup_method_args = cls._get_setup_method_args(**locals())
        setup_method_args |= {"setup_method_name": "setup_mudata"} if modalities_of(adata) else {}  # for `load`
        cls._check_set_up(kwargs)
        if saved := kwargs.get("source_registry"):  # the model has its own cells: the data only adds their annotations
            axis = TimeField.saved_axis(saved)
        else:
            experiment = Experiment.read(adata, Keys.among(setup_method_args["setup_args"]))
            if not allow_confounded_batches:
                experiment.check_correction(*correction_of(adata, experiment.cells.z))
            experiment.check_groups(Settings.min_group_cells)
            if clone_key is not None:
                check_clones(experiment.cells.clone, experiment.cells.time, clone_key)
            note_looks(adata, latent_key, experiment.cells.z)
            axis = experiment.axis
            logger.info(axis.describe())
        columns = {"condition": condition_key, "sample": sample_key, "growth": growth_key, "clone": clone_key}
        columns |= {f"group{place or ''}": key for place, key in enumerate(as_list(couple_within))}
        columns[REGISTRY_KEYS.MINIFY_TYPE_KEY] = None  # which tells scvi-tools that it may load data without counts
        anndata_fields = [TimeField(time_key, axis), *(ColumnField(*column) for column in columns.items())]
        if not saved or latent_key in adata.obsm:
            anndata_fields.append(ObsmField("latent", latent_key, correct_data_format=False))
        manager = ReadOnlyManager(fields=anndata_fields, setup_method_args=setup_method_args)
        with quietly():  # scvi-tools announces that it numbers the embedding's columns
            manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)
        adata.uns[_keys.LATENT_KEY] = latent_key

    setup_mudata = setup_anndata

    def train(
        self,
        max_epochs: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        batch_size: int | None = None,
        plan_kwargs: dict | None = None,
        checkpoint_dir: str | os.PathLike | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Match cells by optimal transport and fit the flow to the paths between them.

        Parameters
        ----------
        max_epochs
            Length of training, in epochs of 50 steps. By default it grows with the number of intervals.
        accelerator, devices
            As in Lightning. Several devices train with DDP.
        batch_size
            Pairs of cells in a step, on each device. By default 256 to 1,024, by the number of intervals.
        plan_kwargs
            Arguments of :class:`~flatscvi.flow.FlowTrainingPlan`, such as ``lr``.
        checkpoint_dir
            Keep a checkpoint here, and resume from it if there is one.
        **trainer_kwargs
            Arguments of :class:`scvi.train.Trainer`, such as ``enable_progress_bar``.
        """
        experiment, seed, hardware = self._experiment, fixed_seed(), Hardware.choose(accelerator, devices)
        n_segments = len(experiment.segments)
        batch_size = default_batch_size(n_segments) if batch_size is None else whole("batch_size", batch_size)
        self.fitted_diffusion_ = self._couplings.diffusion
        couplings = {arm: self._couplings.of(course, self.diffusion) for arm, course in experiment.courses.items()}
        if (key := self._keys.clone_key) is not None and not self._couplings.are_informed(self.diffusion):
            logger.warning(f"The clones of obs[{key!r}] are no more alike than random cells, so they changed little.")
        pairs = draw_pairs(experiment, couplings, self._interpolation, seed)
        plan = FlowTrainingPlan(self.module, pairs, self._settings, batch_size, **plan_kwargs or {})
        max_epochs = default_epochs(n_segments, batch_size) if max_epochs is None else max_epochs
        settings = {"plan": plan_kwargs or {}, "batch_size": batch_size, "constants": self.settings_}
        self._fit(
            plan,
            max_epochs,
            hardware=hardware,
            settings=settings,
            checkpoint_dir=checkpoint_dir,
            trainer_kwargs=trainer_kwargs,
        )

    def _data_identity(self) -> Any:
        cells = self._experiment.cells
        return (
            cells.z,
            cells.time,
            cells.growth_prior,
            cells.condition.astype(str),
            self._experiment.group_codes,
            cells.clone,
        )

    @cached_property
    def _couplings(self) -> Couplings:
        return Couplings(self._experiment, self._experiment.cells.clone, self._settings, self._relaxation)

    @property
    def time_points(self) -> dict[Any, float]:
        """Each label of the time column → its time, earliest first."""
        return dict(self._axis.points)

    @property
    def conditions(self) -> list:
        """The arms. Empty without a ``condition_key``."""
        return self._experiment.conditions

    @property
    def diffusion(self) -> float:
        """The noise that fates default to, in :attr:`diffusion_unit`: what the clones show, or else an assumed 0.25."""
        return self.fitted_diffusion_ or self._settings.diffusion

    @property
    def diffusion_unit(self) -> float:
        """What ``diffusion=1`` means, as variance per latent axis and unit of time.

        It is the variance among the cells of a time point divided by the length of the time course.
        """
        return self._experiment.diffusion_unit

    @property
    def experiment(self) -> Experiment:
        """The training cells and their design, once it is sure that the data's embedding is still theirs."""
        self._require_trained()
        if self.adata is not None and self._keys.latent_key in self.adata.obsm:
            check_embedding(self._experiment, self.adata)
        return self._experiment

    @property
    def dynamics(self) -> Dynamics:
        """The trained networks, as functions of latent points."""
        return self._dynamics

    @property
    def _dynamics(self) -> NetworkDynamics:
        self._require_trained()
        return NetworkDynamics(self.module, self._experiment, self._settings)

    def _per_cell(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        adata: AnnData | None,
        indices: Any,
        *,
        z: Any,
        time: Any,
        condition: Any,
    ) -> np.ndarray:
        """Evaluate at cells, each at its own time and in its own arm unless told otherwise, or at bare points."""
        experiment, cells = self._experiment, self._experiment.cells
        if z is not None:
            if adata is not None or indices is not None or time is None:
                raise ValueError("Give either cells (`adata`, `indices`), or points `z` with their `time`.")
            z, labels = points(z, cells.z.shape[1]), None
            condition = experiment.course(condition).condition
        elif (adata is None or adata is self.adata) and self._keys.latent_key not in getattr(self.adata, "obsm", {}):
            rows = select(experiment, self.adata, indices)
            z, times, labels = cells.z[rows], cells.time[rows], cells.condition[rows]
        else:
            z, times, labels = read_points(experiment, self._require_data(adata), indices)
        if time is not None:
            times = self._axis.resolve_each(time, len(z))
        return experiment.evaluate(function, z, times=times, labels=labels, condition=condition)

    def get_velocity(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        *,
        z: Any = None,
        time: Any = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Return velocities, in latent units per unit of time.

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

        Returns
        -------
        Cells × d. :func:`flatscvi.pl.velocity` looks for them in ``obsm["velocity_flatscvi"]``.
        """
        return self._per_cell(self.dynamics.velocity, adata, indices, z=z, time=time, condition=condition)

    def get_growth_rate(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        *,
        z: Any = None,
        time: Any = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Return how fast each cell's population changes in share, as a log per unit of time, plus any growth prior.

        It is taken over the interval that follows the cell, or the last one. A change in share may be division or
        death, but also dissociation, sorting or migration into the tissue; what sampling noise could explain is shrunk
        away. The overall level comes from the prior. Without one, rates compare only within an interval and group.

        Parameters
        ----------
        adata, indices, z, time, condition
            As for :meth:`get_velocity`.

        Returns
        -------
        A rate for each cell.
        """
        if not self.dynamics.grows:
            raise ValueError("A balanced flow has no growth. Pass `unbalanced=True`, or set up with a `growth_key`.")
        return self._per_cell(self.dynamics.growth_rate, adata, indices, z=z, time=time, condition=condition)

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
            at each time. Snapshots cannot determine it, but clones can: see :attr:`diffusion`.
        seed
            Seed of that noise.

        Returns
        -------
        The moved points, in the shape of ``z``.

        Examples
        --------
        >>> first = adata.obsm["X_flatscvi"][adata.obs["day"] == 0]
        >>> flow.transport(first, 0, 8).shape == first.shape
        True
        """
        paths = self.get_trajectories(z, [start_time, end_time], condition=condition, diffusion=diffusion, seed=seed)
        return paths[1].reshape(np.shape(z))

    def get_trajectories(
        self, z: Any, times: Sequence[Any], condition: Any = None, diffusion: float = 0.0, seed: int | None = 0
    ) -> np.ndarray:
        """Follow latent points through several times.

        Parameters
        ----------
        z
            Latent points at ``times[0]``, cells × d.
        times
            Any times within the observed range, in the order in which they are visited.
        condition, diffusion, seed
            As for :meth:`transport`.

        Returns
        -------
        The paths, times × cells × d.
        """
        dynamics, course, rng = self.dynamics, self._experiment.course(condition), np.random.default_rng(seed)
        z = points(z, self._experiment.cells.z.shape[1])
        if np.ndim(times) != 1 or not len(times):
            raise ValueError("`times` must be a list of times, the first of which is that of `z`.")
        stops = [course.check(self._axis.resolve(time)) for time in times]
        fits_in_memory((len(stops), *z.shape), 8, "Follow fewer cells, or ask for fewer times.")
        paths = np.empty((len(stops), *z.shape))
        paths[0] = z
        for k in range(1, len(stops)):
            paths[k] = dynamics.move(paths[k - 1], course, stops[k - 1], stops[k], diffusion=diffusion, seed=rng)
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
        extrapolate: bool = False,
    ) -> Any:
        """Return the latent population at any time.

        Observed cells are pushed forward from the time point before and backward from the one after, in shares
        weighted by nearness, and drawn in proportion to their growth on the way. Each keeps its own pace, as
        far as the observed time points show that cells stray from the clock.

        Parameters
        ----------
        time
            Any time within the observed range.
        n_cells
            By default about as many as the neighbouring time points have.
        condition, group
            An arm, and one of the ``couple_within`` groups: a label, or with several columns a tuple of them.
        start_time
            Push this time point's cells only.
        seed
            Seed of the draw.
        return_sources
            Also return the position, among the training cells, of the cell that each comes from.
        relatives_of
            Push these training cells only (names, positions or a mask): their descendants or ancestors at ``time``.
        extrapolate
            Allow a time up to one typical gap after the last time point. Cells go on as they came, and slow down.

        Returns
        -------
        Cells × d, and with ``return_sources`` their sources.

        Examples
        --------
        >>> flow.sample(3.5, n_cells=100).shape
        (100, 10)
        """
        dynamics, course, cells = self._dynamics, self._experiment.course(condition), self._experiment.cells
        if n_cells is not None:
            fits_in_memory((whole("n_cells", n_cells), cells.z.shape[1]), 32, "Ask for fewer cells at a time.")
        start = None if start_time is None else self._axis.resolve(start_time)
        time, everyone = course.check(self._axis.resolve(time), extrapolate), np.arange(len(cells.z))
        chosen = np.isin(
            everyone, everyone if relatives_of is None else select(self._experiment, self.adata, relatives_of)
        )
        shares = source_shares(course, time, start, None if relatives_of is None else chosen)
        eligible = chosen if group is None else chosen & self._experiment.in_group(group)
        rng = np.random.default_rng(seed)
        z, sources = population(dynamics, course, time, shares=shares, eligible=eligible, n_cells=n_cells, rng=rng)
        return (z, sources) if return_sources else z

    def get_lineage(
        self, condition: Any = None, *, diffusion: float | None = None, seed: int | None = 0, resample: bool = False
    ) -> Lineage:
        """Return one arm as a Markov chain over its cells, on which the fate tools of :mod:`flatscvi.tl` are built.

        Parameters
        ----------
        condition
            The arm.
        diffusion, seed
            As for :func:`flatscvi.tl.fate_probabilities`.
        resample
            Build it from each time point's cells drawn again, with replacement.

        Returns
        -------
        The chain. Each arm's latest is kept, so that a series of questions pays for it once.
        """
        experiment, course = self.experiment, self._experiment.course(condition)
        settings = replace(
            self._settings, diffusion=self.diffusion if diffusion is None else check_diffusion(diffusion)
        )
        key, lineage = self._lineages.get(course.condition, (None, None))
        if lineage is None or seed is None or resample or key != (settings, seed):
            lineage = Lineage(experiment, course, self._couplings.of(course, self.diffusion, seed, resample), settings)
            if not resample:
                self._lineages[course.condition] = (settings, seed), lineage
        return lineage

    def get_lineages_given(self, clones: np.ndarray, conditions: Sequence[Any]) -> list[Lineage]:
        """Return the chains that the flow would have with other barcodes, as :func:`flatscvi.tl.score_fates` needs.

        Parameters
        ----------
        clones
            Each training cell's clone as a number, or −1.
        conditions
            The arms.

        Returns
        -------
        A chain for each arm, at the diffusion that those clones show.
        """
        experiment, couplings = self.experiment, Couplings(self._experiment, clones, self._settings, self._relaxation)
        settings = replace(self._settings, diffusion=couplings.diffusion or self._settings.diffusion)
        courses = map(experiment.course, conditions)
        return [Lineage(experiment, course, couplings.of(course, settings.diffusion), settings) for course in courses]
