"""Who descends from whom over each interval."""

from flatscvi.coupling._coupling import Coupling, Landmarks, Link
from flatscvi.coupling._couplings import Couplings
from flatscvi.coupling._islands import large_islands
from flatscvi.coupling._transport import IslandTransport

__all__ = ["Coupling", "Couplings", "IslandTransport", "Landmarks", "Link", "large_islands"]
