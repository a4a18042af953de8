"""An experiment's time axis, cells, arms, groups and samples: read, checked and matched to data in one place."""

from flatscvi.experiment._axis import TimeAxis
from flatscvi.experiment._batches import named_batches, registered_batches
from flatscvi.experiment._cells import Cells, Keys
from flatscvi.experiment._course import Course, Segment, typical_gap
from flatscvi.experiment._experiment import Experiment
from flatscvi.experiment._match import Join, check_embedding, clusters, in_held_order, locate, read_points, select
from flatscvi.experiment._protocols import Decoder, Dynamics, SmoothDecoder

__all__ = [
    "Cells",
    "Course",
    "Decoder",
    "Dynamics",
    "Experiment",
    "Join",
    "Keys",
    "Segment",
    "SmoothDecoder",
    "TimeAxis",
    "check_embedding",
    "clusters",
    "in_held_order",
    "locate",
    "named_batches",
    "read_points",
    "registered_batches",
    "select",
    "typical_gap",
]
