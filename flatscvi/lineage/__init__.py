"""An arm as a Markov chain over its cells, and all the algebra on it."""

from flatscvi.lineage._chain import Lineage, Relatives, shares
from flatscvi.lineage._flow import Flow

__all__ = ["Flow", "Lineage", "Relatives", "shares"]
