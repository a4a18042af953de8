"""Who descends from whom over one interval."""

from flatscvi.coupling._blocks import BlockTransport
from flatscvi.coupling._coupling import FROM_SOURCE, FROM_TARGET, Coupling, Matches

__all__ = ["FROM_SOURCE", "FROM_TARGET", "BlockTransport", "Coupling", "Matches"]
