"""Questions put to trained models."""

from flatscvi.evaluation import HoldoutSummary, holdout, summarize_holdout
from flatscvi.prediction import Band
from flatscvi.tl._arms import compare_fates, compare_trends
from flatscvi.tl._cellrank import cellrank_kernel
from flatscvi.tl._drivers import driver_genes
from flatscvi.tl._fates import cluster_flows, fate_probabilities, transition_table
from flatscvi.tl._genes import gene_velocity
from flatscvi.tl._perturb import perturb, screen
from flatscvi.tl._predict import predict, transfer_labels
from flatscvi.tl._query import map_query
from flatscvi.tl._relatives import ancestors, descendants
from flatscvi.tl._score import score_fates
from flatscvi.tl._spread import Spread
from flatscvi.tl._timing import feature_timing
from flatscvi.tl._trends import gene_trends, observed_trends, predict_expression

__all__ = [
    "Band",
    "HoldoutSummary",
    "Spread",
    "ancestors",
    "cellrank_kernel",
    "cluster_flows",
    "compare_fates",
    "compare_trends",
    "descendants",
    "driver_genes",
    "fate_probabilities",
    "feature_timing",
    "gene_trends",
    "gene_velocity",
    "holdout",
    "map_query",
    "observed_trends",
    "perturb",
    "predict",
    "predict_expression",
    "score_fates",
    "screen",
    "summarize_holdout",
    "transfer_labels",
    "transition_table",
]
