"""The Fisher geometry of count likelihoods, on tensors."""

from flatscvi.geometry._geodesic import curve_length, geodesic
from flatscvi.geometry._metric import metric_statistics, pullback_metric

__all__ = ["curve_length", "geodesic", "metric_statistics", "pullback_metric"]
