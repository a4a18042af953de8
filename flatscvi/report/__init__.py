"""The HTML report of a run."""

from flatscvi.report._basis import basis_or_umap, find_basis
from flatscvi.report._findings import Findings, Question
from flatscvi.report._render import render

__all__ = ["Findings", "Question", "basis_or_umap", "find_basis", "render"]
