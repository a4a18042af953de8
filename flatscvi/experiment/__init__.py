"""An experiment's time axis, cells, arms, groups and samples: read, checked and matched to data in one place."""

from flatscvi.experiment._axis import TimeAxis
from flatscvi.experiment._batches import named_batches, strays
from flatscvi.experiment._cells import Cells, Keys, read_labels, read_latent
from flatscvi.experiment._clones import NO_CLONE, check_clones, read_clones
from flatscvi.experiment._course import Course, Segment, typical_gap
from flatscvi.experiment._experiment import Experiment
from flatscvi.experiment._join import Join, all_counts
from flatscvi.experiment._looks import note_looks, noted_look, principal_plane
from flatscvi.experiment._match import check_embedding, clusters, in_held_order, locate, read_points, select
from flatscvi.experiment._modalities import (
    Modality,
    as_text,
    part_of,
    read_modalities,
    recognise,
    rows_of_part,
    side_by_side,
)
from flatscvi.experiment._observed import Counts
from flatscvi.experiment._origin import correction_of, note_embedding
from flatscvi.experiment._protocols import Decoder, Dynamics, SmoothDecoder

__all__ = [
    "NO_CLONE",
    "Cells",
    "Counts",
    "Course",
    "Decoder",
    "Dynamics",
    "Experiment",
    "Join",
    "Keys",
    "Modality",
    "Segment",
    "SmoothDecoder",
    "TimeAxis",
    "all_counts",
    "as_text",
    "check_clones",
    "check_embedding",
    "clusters",
    "correction_of",
    "in_held_order",
    "locate",
    "named_batches",
    "note_embedding",
    "note_looks",
    "noted_look",
    "part_of",
    "principal_plane",
    "read_clones",
    "read_labels",
    "read_latent",
    "read_modalities",
    "read_points",
    "recognise",
    "rows_of_part",
    "select",
    "side_by_side",
    "strays",
    "typical_gap",
]
