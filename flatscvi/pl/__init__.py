"""Plots of AnnData and frames.

As in scanpy, each takes ``ax`` and returns the axes that it drew on. None writes to the AnnData.
"""

from flatscvi.pl._charts import arms, drivers, gene_trends, history, holdout
from flatscvi.pl._embeddings import embedding, fates, geodesics, geometry, modality_shares, paths, predicted, velocity
from flatscvi.pl._query import query
from flatscvi.pl._sankey import sankey
from flatscvi.pl._tree import lineage_tree

__all__ = [
    "arms",
    "drivers",
    "embedding",
    "fates",
    "gene_trends",
    "geodesics",
    "geometry",
    "history",
    "holdout",
    "lineage_tree",
    "modality_shares",
    "paths",
    "predicted",
    "query",
    "sankey",
    "velocity",
]
