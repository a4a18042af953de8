"""The HTML report of a run."""

from flatscvi.report._findings import Findings, Question
from flatscvi.report._render import render

__all__ = ["Findings", "Question", "render"]
