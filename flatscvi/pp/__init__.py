"""Preparing data: gene selection and growth priors."""

from flatscvi.pp._genes import select_genes, variable_genes
from flatscvi.pp._growth import growth_prior

__all__ = ["growth_prior", "select_genes", "variable_genes"]
