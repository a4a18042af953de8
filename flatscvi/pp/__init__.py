"""Preparing data: the choice of genes and peaks, and growth priors."""

from flatscvi.pp._genes import variable_genes
from flatscvi.pp._growth import growth_prior
from flatscvi.pp._select import select_genes, select_peaks

__all__ = ["growth_prior", "select_genes", "select_peaks", "variable_genes"]
