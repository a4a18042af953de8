"""A MuData's modalities, side by side in one matrix. A cell that lacks one has no counts in its columns."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import find_column, modalities_of, one_of, some
from flatscvi._counts import are_reads, as_fragments, check_counts
from flatscvi._labels import tidy
from flatscvi.experiment._observed import Counts

JOINED_CELLS = 10_000  # at a time
KINDS = {  # with the names that people give them
    "rna": ("rna", "gex", "gene expression", "gene_expression", "expression", "mrna", "scrna"),
    "atac": ("atac", "peaks", "accessibility", "chromatin", "scatac"),
    "protein": ("protein", "proteins", "prot", "adt", "cite", "antibody capture", "protein_expression"),
}


class Modality(NamedTuple):
    """One modality of a model, and its columns among all the model's."""

    name: str
    kind: str
    layer: str | None
    start: int = 0
    stop: int = 0

    @property
    def span(self) -> slice:
        """Its columns."""
        return slice(self.start, self.stop)

    def features(self, names: Any) -> pd.Index:
        """Return its own names, given all the model's. Those have a prefix if there are several modalities."""
        own = pd.Index(names[self.span])
        return own if len(own) == len(names) else own.str.removeprefix(f"{self.name}:")


def read_modalities(text: str | None) -> dict[str, Modality]:
    """Return the modalities that :func:`side_by_side` noted."""
    return {entry[0]: Modality(*entry) for entry in json.loads(text or "[]")}


def as_text(modalities: Iterable[Modality], sizes: Iterable[int]) -> str:
    """Return what :func:`read_modalities` reads, for modalities of these numbers of features."""
    ends = np.cumsum([0, *sizes]).tolist()
    return json.dumps([one._replace(start=ends[k], stop=ends[k + 1]) for k, one in enumerate(modalities)])


def recognise(
    mdata: Any, modalities: Mapping[str, str] | None, layers: Mapping[str, Any] | str | None
) -> list[Modality]:
    """Return the modalities to use: those that ``setup_mudata``'s argument names, or else those with usual names.

    ``layers`` is by kind, or one name for whichever have such a layer.
    """
    parts = modalities_of(mdata)
    named = {key.removesuffix("_layer"): name for key, name in (modalities or {}).items() if "_key" not in key}
    if not named:
        pairs = [(kind, name) for kind, usual in KINDS.items() for name in parts if tidy(name) in usual]
        if not pairs or len(named := dict(pairs)) < len(pairs):
            raise ValueError(
                f"Say which of the modalities {some(parts)} is what, as in `modalities={{'rna_layer': ..., "
                "'atac_layer': ..., 'protein_layer': ...}`."
            )
        if unused := [name for name in parts if name not in named.values()]:
            logging.getLogger(_keys.LOGGER).warning(f"{some(unused)} is left out. To use it, pass `modalities`.")
    for kind, name in named.items():
        one_of("modalities", f"{kind}_layer", [f"{known}_layer" for known in KINDS])
        one_of("modalities", name, list(parts))
    if len(set(named.values())) < len(named):
        raise ValueError("`modalities` names one modality as two kinds.")
    if not isinstance(layers, Mapping):
        has = [kind for kind, name in named.items() if layers in parts[name].layers]
        layers = dict.fromkeys(has or named, layers)
    return [Modality(named[kind], kind, layers.get(kind)) for kind in KINDS if kind in named]


def part_of(data: AnnData | None, name: str | None) -> AnnData | None:
    """Return a MuData's modality, by default its RNA or its first. An AnnData is returned as it is."""
    if not (parts := modalities_of(data)):
        return data
    if name is None:
        name = next((name for name in parts if tidy(name) in KINDS["rna"]), next(iter(parts)))
    if (part := parts.get(name)) is None:
        return None
    layers = {key: values for key, values in part.layers.items() if key is not None}
    tables = {"": data.obs} | {f"{other}:": each.obs for other, each in parts.items()}  # type: ignore[union-attr]
    columns: dict[Any, Any] = {}
    for prefix, table in tables.items():  # under every name by which `find_column` knows them
        if table.index.equals(part.obs_names) or table.index.is_unique:
            table = table if table.index.equals(part.obs_names) else table.reindex(part.obs_names)
            columns = {f"{p}{key}": column.array for key, column in table.items() for p in {"", prefix}} | columns
    return AnnData(part.X, pd.DataFrame(columns, part.obs_names), part.var, {_keys.MODALITY: name}, layers=layers)


def part_for(data: AnnData | None, name: str, modalities: Iterable[Modality], features: Any) -> AnnData | None:
    """Return one of a model's modalities. An AnnData is the one most like it: genes and proteins can share names."""
    if data is None or modalities_of(data):
        return part_of(data, name)
    own = {one.name: one.features(features) for one in modalities}
    shared = {key: names.isin(data.var_names).sum() / (len(names) + data.n_vars) for key, names in own.items()}
    return data if len(own) == 1 or shared[name] == max(shared.values()) > 0 else None


def rows_of_part(data: AnnData, part: AnnData) -> np.ndarray:
    """Return where each cell of some data is in one of its modalities, or −1."""
    if part.obs_names.equals(data.obs_names):
        return np.arange(part.n_obs)
    if not part.obs_names.is_unique:
        raise ValueError("Some cells of one modality share names, so they can't be matched with the others'.")
    return part.obs_names.get_indexer(data.obs_names)


def _checked(data: AnnData, part: Any, modality: Modality, layer: str | None) -> Counts:
    try:
        check_counts(part, layer, allow_empty=True)
    except (KeyError, ValueError) as error:
        cause = error.args[0].replace("`layer", f"`{modality.kind}_layer")
        raise type(error)(f"In the modality {modality.name!r}: {cause}") from None
    return Counts(part, layer, rows_of_part(data, part))


def side_by_side(
    data: AnnData, modalities: list[Modality], columns: Iterable[str | None], features: Any = None
) -> AnnData:
    """Return a MuData as one AnnData in memory, with ATAC as fragments and with these ``obs`` columns.

    Given a model's ``features``, only those are taken, and a modality may be absent.
    """
    names, sources = [], []
    for modality in modalities:
        part = part_of(data, modality.name) if features is None else part_for(data, modality.name, modalities, features)
        layer = modality.layer if features is None or modality.layer in getattr(part, "layers", ()) else None
        counts = None if part is None else _checked(data, part, modality, layer)
        names.append(counts.genes if counts and features is None else modality.features(features))
        halves = bool(counts and modality.kind == "atac" and are_reads(counts.sample))
        sources.append((counts, counts and counts.places_of(names[-1]), halves))
        if halves:
            logging.getLogger(_keys.LOGGER).info(
                f"{modality.name!r} holds counts of reads, which are taken as fragments."
            )
    if not any(counts for counts, _, _ in sources):
        raise ValueError(f"The data has none of the model's modalities, {some(one.name for one in modalities)}.")

    def read(cells: np.ndarray, size: int, counts: Counts | None, places: Any, halves: bool) -> sparse.csr_matrix:
        if counts is None:
            return sparse.csr_matrix((len(cells), size), dtype=np.float32)
        block = sparse.vstack([block[:, places] for _, block in counts.blocks(cells)], format="csr")
        return as_fragments(block) if halves else block

    sizes, starts = [len(own) for own in names], range(JOINED_CELLS, data.n_obs, JOINED_CELLS)
    blocks = [
        sparse.hstack([read(cells, size, *source) for size, source in zip(sizes, sources, strict=True)], format="csr")
        for cells in np.split(np.arange(data.n_obs), starts)
    ]
    obs = data.obs.copy()
    for key in filter(None, columns):
        if (column := find_column(data, key)) is not None:
            obs[key] = column.array
    prefixes = [f"{one.name}:" if len(modalities) > 1 else "" for one in modalities]
    var = pd.DataFrame(index=[prefix + name for prefix, own in zip(prefixes, names, strict=True) for name in own])
    return AnnData(sparse.vstack(blocks, format="csr"), obs, var, {_keys.MODALITIES: as_text(modalities, sizes)})
