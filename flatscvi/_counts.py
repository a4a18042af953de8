"""Reading count matrices in chunks, however they are stored, and telling counts from what is not."""

from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset
from scipy import sparse

CHUNK_ENTRIES = 8_000_000  # cells × genes in one chunk of a full pass
FEW_CELLS = 10  # with fractions, from which one can tell how they came about
LARGEST_LOG = 20.0  # log2(1 + a million): no logged value is larger


def count_matrix(adata: AnnData, layer: str | None = None) -> Any:
    """Return ``X`` or a layer, in a form whose rows are cheap to read."""
    if layer is not None and layer not in adata.layers:
        raise KeyError(f"adata.layers has no {layer!r}. Its layers are: {[k for k in adata.layers if k]}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise ValueError(f"`adata.X` is empty. {_where_counts_are(adata, layer)}")
    return by_rows(matrix)


def by_rows(matrix: Any) -> Any:
    """Convert a matrix that is stored by columns, since each of its rows is spread over all of it."""
    if isinstance(matrix, CSCDataset):
        matrix = matrix.to_memory()
    if isinstance(matrix, pd.DataFrame):
        return matrix.to_numpy()
    return matrix.tocsr() if sparse.issparse(matrix) else matrix


def _canonical(block: Any, copy: bool = True) -> sparse.csr_matrix:
    block = sparse.csr_matrix(
        block.astype(np.float32, copy=copy) if sparse.issparse(block) else np.asarray(block, np.float32)
    )
    block.sum_duplicates()
    block.eliminate_zeros()
    return block


def chunks(matrix: Any) -> Iterator[tuple[slice, sparse.csr_matrix]]:
    """Yield consecutive rows as float32 CSR, with their place in the matrix."""
    step = max(1, CHUNK_ENTRIES // max(1, matrix.shape[1]))
    for start in range(0, matrix.shape[0], step):
        rows = slice(start, min(start + step, matrix.shape[0]))
        yield rows, _canonical(matrix[rows])


def read_rows(matrix: Any, rows: np.ndarray) -> sparse.csr_matrix:
    """Return rows as float32 CSR, in the order asked for, whether the matrix is in memory or on disk."""
    if sparse.issparse(matrix):
        return _canonical(matrix[rows], copy=False)
    wanted, order = np.unique(rows, return_inverse=True)
    # Disks are read in runs: a new one starts after a long gap, and before a chunk would be exceeded.
    step = max(1, CHUNK_ENTRIES // matrix.shape[1])
    runs = np.split(wanted, np.flatnonzero((np.diff(wanted) > 64) | (np.diff(wanted // step) > 0)) + 1)
    blocks = [_canonical(matrix[int(run[0]) : int(run[-1]) + 1][run - run[0]]) for run in runs]
    return sparse.vstack(blocks, format="csr")[order]


def digest(matrix: Any) -> list[str]:
    """Return hashes of all of a matrix's values, which are the same however it is stored."""
    blocks = (block for _, block in chunks(by_rows(matrix)))
    return [joblib.hash((b.shape, b.data, b.indices.astype(np.int32), b.indptr.astype(np.int64))) for b in blocks]


def row_sums(block: sparse.csr_matrix) -> np.ndarray:
    """Return each cell's total, in float64."""
    return block @ np.ones(block.shape[1])


def membership(codes: np.ndarray, n_groups: int | None = None, dtype: Any = float) -> sparse.csr_array:
    """Return groups × items, with a 1 for each item's group. Multiplying by it sums rows by group."""
    shape = (codes.max() + 1 if n_groups is None else n_groups, len(codes))
    return sparse.csr_array((np.ones(len(codes), dtype), (codes, np.arange(len(codes)))), shape)


def are_reads(block: sparse.csr_matrix) -> bool:
    """Return whether ATAC counts are of reads. Both ends of a fragment are read, so even counts outnumber odd ones."""
    ones, twos, threes, fours = (int((block.data == k).sum()) for k in range(1, 5))
    return twos > ones and fours >= threes


def as_fragments(block: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return counts of reads as counts of fragments (Martens et al. 2024)."""
    return sparse.csr_matrix((np.ceil(block.data / 2), block.indices, block.indptr), block.shape)


def normalised(block: sparse.csr_matrix, total: float) -> sparse.csr_matrix:
    """Return the counts scaled to the same total in every cell."""
    factors = np.repeat(total / np.maximum(row_sums(block), 1e-30), np.diff(block.indptr))
    return sparse.csr_matrix(((block.data * factors).astype(np.float32), block.indices, block.indptr), block.shape)


def check_counts(adata: AnnData, layer: str | None = None, allow_empty: bool = False) -> None:
    """Read the whole matrix once, and raise unless it holds raw or ambient-corrected counts in every cell."""
    if not isinstance(adata, AnnData):
        raise ValueError(
            f"This takes an AnnData, and not a {type(adata).__name__}. Pass one modality, or use `setup_mudata`."
        )
    if 0 in adata.shape:
        raise ValueError(f"The data has {adata.n_obs} cells and {adata.n_vars} genes.")
    where = "`adata.X`" if layer is None else f"`adata.layers[{layer!r}]`"
    fault, empty = _diagnose(count_matrix(adata, layer), adata.obs_names)
    if fault:
        raise ValueError(f"{where} {fault}. The model needs raw counts. {_where_counts_are(adata, layer)}")
    if len(empty) and not allow_empty:
        raise ValueError(
            f"{where} has no counts in {_cells(empty)}. Drop them with `sc.pp.filter_cells(adata, min_counts=1)`."
        )


def looks_like_counts(block: sparse.csr_matrix) -> bool:
    """Return whether some cells have any counts, and nothing else."""
    return bool(block.nnz) and not _diagnose(block, pd.RangeIndex(block.shape[0]))[0]


def _cells(names: pd.Index) -> str:
    shown = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
    return f"{len(names):,} cell{'s' * (len(names) != 1)} ({shown})"


def _diagnose(matrix: Any, names: pd.Index) -> tuple[str, pd.Index]:
    """Return why a matrix is not counts (empty if it is), and its cells without counts."""
    not_finite, negative, fractional, logged = np.zeros((4, len(names)), dtype=bool)
    totals, unlogged_totals, steps, largest = np.zeros((4, len(names)))
    n_seen, smallest = np.zeros(matrix.shape[1]), np.full(matrix.shape[1], np.inf)  # by gene, in cells with fractions
    for rows, block in chunks(matrix):
        values = block.data
        totals[rows] = row_sums(block)
        not_finite[rows] = ~np.isfinite(totals[rows])
        if values.min(initial=0) < 0 or (values != np.rint(values)).any():
            negative[rows] = _per_row(block, values < 0) > 0
            fractional[rows] = _per_row(block, values != np.rint(values)) > 0
            unlogged_totals[rows] = _per_row(block, np.expm1(np.minimum(values, LARGEST_LOG)))
            steps[rows], largest[rows] = _count_steps(block), block.max(axis=1).toarray().ravel()
            logged[rows] = fractional[rows] & (steps[rows] == 0) & _is_log_of_counts(block)
            part = block[fractional[rows]]
            n_seen += np.bincount(part.indices, minlength=len(n_seen))
            np.minimum.at(smallest, part.indices, part.data)

    fault, which, n = "", _cells(names[fractional]), fractional.sum()
    if not_finite.any():
        fault = f"holds NaN or infinite values in {_cells(names[not_finite])}"
    elif negative.any():
        fault = f"holds negative values in {_cells(names[negative])}, which looks scaled or z-scored"
    elif n >= FEW_CELLS or n > 0.1 * len(names):
        steps, is_level = steps[fractional], _share_a_total(totals, fractional)
        is_sparse = (n_seen >= FEW_CELLS) & (n_seen < 0.9 * n)  # a gene that is often 0 is also sometimes about 1
        if _near_equal(totals[fractional]):
            fault = f"sums to {np.median(totals[fractional]):,.6g} in {which}, which looks depth-normalised"
        elif largest[fractional].max() < LARGEST_LOG or _near_equal(unlogged_totals[fractional]):
            fault = (
                f"holds non-integer values up to {largest[fractional].max():.3g} in {which}, which looks log-normalised"
            )
        elif logged.sum() >= max(FEW_CELLS, 0.002 * n):
            fault = f"holds logarithms of counts in {_cells(names[logged])}, which looks log-normalised"
        # Removing ambient RNA shrinks a cell's counts a little. Normalising inflates some cells, or shrinks all a lot.
        elif (steps > 0).mean() > 0.5 and ((steps > 1.001).mean() > 0.1 or np.median(steps[steps > 0]) < 0.5):
            fault = f"holds counts times a factor per cell in {which}, which looks depth-normalised"
        elif is_level.any():
            fault = f"sums to {totals[is_level][0]:,.6g} in {_cells(names[is_level])}, which looks depth-normalised"
        elif is_sparse.sum() >= 5 and np.median(smallest[is_sparse]) > 3:
            first = np.median(smallest[is_sparse])
            fault = f"jumps from 0 to fractions such as {first:.3g} in {which}, which looks like TPM or FPKM"
    return fault, names[totals == 0]


def _share_a_total(totals: np.ndarray, fractional: np.ndarray) -> np.ndarray:
    """Return the cells with fractions whose total is, to six digits, that of far more cells than chance allows."""
    rounded = np.round(np.log10(np.maximum(totals, 1e-30)) * 1e5)
    values, counts = np.unique(rounded[fractional], return_counts=True)
    beside = np.abs(rounded[fractional] - values[counts.argmax()]) < 2000  # within 5%
    usual = np.sort(np.pad(counts, (5, 0)))[-5]  # shallow cells with whole totals share them, but share many alike
    is_many = counts.max() >= max(FEW_CELLS, 0.2 * beside.sum(), 3 * usual)
    return fractional & (rounded == values[counts.argmax()]) & is_many


def _is_log_of_counts(block: sparse.csr_matrix) -> np.ndarray:
    """Return the rows that are log(1 + a factor × counts), in base e, 2 or 10."""
    found = np.zeros(block.shape[0], bool)
    for base in (np.e, 2, 10):
        unlogged = np.expm1(np.minimum(block.data, LARGEST_LOG) * np.log(base))
        step = _count_steps(sparse.csr_matrix((unlogged, block.indices, block.indptr), block.shape))
        found |= (step > 0) & (_per_row(block, unlogged > 1.5 * np.repeat(step, np.diff(block.indptr))) >= 5)
    return found & (_per_row(block, block.data >= LARGEST_LOG) == 0)


def _per_row(block: sparse.csr_matrix, values: np.ndarray) -> np.ndarray:
    return row_sums(sparse.csr_matrix((values, block.indices, block.indptr), shape=block.shape))


def _near_equal(totals: np.ndarray) -> bool:
    low, high = np.percentile(totals, [10, 90])
    return len(totals) >= 5 and bool(high - low < 0.01 * high)


def _count_steps(block: sparse.csr_matrix) -> np.ndarray:
    """Return each row's smallest value if the others are whole multiples of it, as in rescaled counts, and else 0."""
    sizes = np.diff(block.indptr)
    smallest = np.zeros(len(sizes))
    smallest[sizes > 0] = np.minimum.reduceat(block.data, block.indptr[:-1][sizes > 0])
    with np.errstate(all="ignore"):
        multiples = block.data / np.repeat(smallest, sizes)
        off = _per_row(block, np.abs(multiples - np.rint(multiples)) > 0.02)
    return np.where(off <= 0.05 * sizes, smallest, 0)


def _where_counts_are(adata: AnnData, layer: str | None) -> str:
    places = [
        (adata.layers[key], f"`adata.layers[{key!r}]` looks like them: pass `layer={key!r}`.")
        for key in adata.layers
        if key not in (None, layer)
    ]
    if layer is not None and adata.X is not None:
        places.append((adata.X, "`adata.X` looks like them: leave `layer` out."))
    if adata.raw is not None:
        places.append((adata.raw.X, "`adata.raw` looks like them: use `adata.raw.to_adata()`."))
    head = min(adata.n_obs, 1000)
    found = [advice for matrix, advice in places if not _diagnose(by_rows(matrix)[:head], adata.obs_names[:head])[0]]
    found.sort(key=lambda advice: "count" not in advice)
    return found[0] if found else "No layer and no `adata.raw` looks like them: go back to the unnormalised matrix."
