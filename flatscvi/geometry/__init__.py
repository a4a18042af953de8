"""The Fisher geometry of count likelihoods, on tensors."""

from flatscvi.geometry._geodesic import curve_length, geodesic
from flatscvi.geometry._metric import fisher_weights, isometry, metric_statistics, pullback_metric

__all__ = ["curve_length", "fisher_weights", "geodesic", "isometry", "metric_statistics", "pullback_metric"]
