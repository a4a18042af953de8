"""The flow on AnnData."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

import joblib
import numpy as np
from anndata import AnnData
from scvi.data.fields import ObsmField

from flatscvi import _keys
from flatscvi._checks import non_negative, obs_column, one_of, unconfounded, whole
from flatscvi._scvi import ColumnField, ReadOnlyManager, TimeField, fixed_seed, quietly
from flatscvi._time import TimeAxis, plain
from flatscvi.flow._cells import Cells
from flatscvi.flow._design import Design
from flatscvi.flow._dynamics import Dynamics
from flatscvi.flow._module import FlowModule
from flatscvi.flow._pairs import solve_pairs
from flatscvi.flow._queries import QueryMixin
from flatscvi.flow._trainingplan import FlowTrainingPlan, default_batch_size, default_epochs

logger = logging.getLogger(_keys.LOGGER)

LONG_COURSE = 12  # intervals in a row


class LatentFlowModel(QueryMixin):
    """How cells move through a latent space, learned from snapshots by optimal-transport flow matching.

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
        Let cells grow and die, so that a change in composition need not be explained by movement.
    growth_penalty
        How much unbalanced couplings charge for growth that departs from the prior. Large values approach balanced.
        Beyond 12 intervals it is raised with the square of their number.
    n_hidden, n_layers
        Size of the velocity network.
    registry
        Passed by :meth:`load`.

    Examples
    --------
    >>> LatentFlowModel.setup_anndata(adata, time_key="day")
    >>> flow = LatentFlowModel(adata)
    >>> flow.train()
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
        super().__init__(adata, registry)
        one_of("interpolation", interpolation, ["smooth", "linear", "spline"])
        one_of("unbalanced", unbalanced, [True, False])
        if non_negative("growth_penalty", growth_penalty) < 0.01:
            raise ValueError("`growth_penalty` must be at least 0.01.")
        self.interpolation, self.unbalanced, self.growth_penalty = interpolation, unbalanced, growth_penalty
        self._network = (whole("n_hidden", n_hidden), whole("n_layers", n_layers), non_negative("sigma", sigma))
        self._grows = unbalanced or self.get_setup_arg("growth_key") is not None
        self._model_summary_string = (
            f"LatentFlowModel with interpolation: {interpolation}, sigma: {sigma}, unbalanced: {self.unbalanced}, "
            f"n_hidden: {n_hidden}, n_layers: {n_layers}."
        )
        self.init_params_ = self._get_init_params(locals())
        self.axis = TimeField.saved_axis(self.registry_)
        self._lineages = {}
        if registry is None:  # a loaded model gets its cells from the file
            self.cells_ = vars(Cells.read(adata, self.registry_["setup_args"], self.axis))

    @property
    def cells_(self) -> dict[str, np.ndarray]:
        """The training cells as plain arrays, which is how they are saved. Setting them builds the networks."""
        return vars(self.dynamics.cells)

    @cells_.setter
    def cells_(self, arrays: dict[str, Any]) -> None:
        self.dynamics = Dynamics(Cells(**{name: np.asarray(values) for name, values in arrays.items()}))
        n_latent, n_segments = self.dynamics.cells.z.shape[1], self.dynamics.design.n_segments
        self.module = self.dynamics.module = FlowModule(n_latent, n_segments, *self._network, self._grows)

    def _get_user_attributes(self) -> list[tuple[str, Any]]:
        return [*super()._get_user_attributes(), ("cells_", self.cells_)]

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
        couple_within: str | None = None,
        sample_key: str | None = None,
        growth_key: str | None = None,
        allow_confounded_batches: bool = False,
        **kwargs: Any,
    ) -> None:
        """Register the data. It needs no ``X``.

        Parameters
        ----------
        adata
            Cells with an embedding and a collection time.
        time_key
            ``obs`` column of times: numbers, dates, durations, or labels such as ``E14.5``, ``Day 00-03`` or ``6h``.
        latent_key
            ``obsm`` key of the embedding.
        time_map
            The time of each label, where the labels are ambiguous.
        condition_key
            ``obs`` column of treatment arms. Each has its own flow, and they may share pre-treatment cells.
        couple_within
            ``obs`` column of groups that cells cannot leave, such as donors, cell lines or sort gates.
        sample_key
            ``obs`` column of replicates, over which arms are compared.
        growth_key
            ``obs`` column of prior log growth per unit of time, as :func:`flatscvi.pp.growth_prior` writes.
        allow_confounded_batches
            Accept data whose embedding was corrected for batches that each belong to one time point.
        """
        time_map = None if time_map is None else {plain(label): plain(time) for label, time in time_map.items()}
        setup_method_args = cls._get_setup_method_args(**locals())
        if saved := kwargs.get("source_registry"):  # the model has its own cells: the data only adds their annotations
            axis = TimeField.saved_axis(saved)
        else:
            axis = TimeAxis.from_column(obs_column(adata, time_key), time_map)
            cells = Cells.read(adata, setup_method_args["setup_args"], axis)
            Design(cells)
            if not allow_confounded_batches:
                _check_registered_batches(adata, cells.time)
            logger.info(axis.describe())
        columns = {"condition": condition_key, "group": couple_within, "sample": sample_key, "growth": growth_key}
        anndata_fields = [TimeField(time_key, axis), *(ColumnField(*column) for column in columns.items())]
        if not saved or latent_key in adata.obsm:
            anndata_fields.append(ObsmField("latent", latent_key, correct_data_format=False))
        manager = ReadOnlyManager(fields=anndata_fields, setup_method_args=setup_method_args)
        with quietly():  # scvi-tools announces that it numbers the embedding's columns
            manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)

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
        cells, design = self.dynamics.cells, self.dynamics.design
        batch_size = default_batch_size(design.n_segments) if batch_size is None else whole("batch_size", batch_size)
        # Each interval reads a little noise as growth, and adds a little error. Along a long course they would compound
        # and fling cells out of the data, so there growth costs more and the field is kept smoother.
        length = max(1, max(len(course.segments) for course in design.courses.values()) / LONG_COURSE)
        relaxation = length**2 * self.growth_penalty if self.unbalanced else None
        pairs = solve_pairs(
            self.dynamics.standardised(cells.z), cells, design, relaxation, self.interpolation, fixed_seed()
        )
        options = {"weight_decay": float(np.interp(length, [1, 2], [0.01, 0.3]))} | (plan_kwargs or {})
        plan = FlowTrainingPlan(self.module, pairs, batch_size, **options)
        plan.signature = joblib.hash((pairs.source.numpy(), pairs.target.numpy(), batch_size))
        max_epochs = default_epochs(design.n_segments, batch_size) if max_epochs is None else max_epochs
        self._fit(plan, max_epochs, accelerator, devices, checkpoint_dir, trainer_kwargs)


def _check_registered_batches(adata: AnnData, times: np.ndarray) -> None:
    if _keys.SCVI_BATCH in adata.obs:
        unconfounded(adata.obs[_keys.SCVI_BATCH], times, "the `batch_key` that this data was set up with")
    for key, codes in dict(adata.obsm.get(_keys.SCVI_COVARIATES, {})).items():
        unconfounded(codes, times, f"the covariate {key!r} that this data was set up with")
