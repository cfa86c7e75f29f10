"""The records of `Cluster.map`, which runs each chunk of items as a job."""

from typing import Any, NamedTuple

import numpy as np

from nbdist.errors import Failure

SCALAR_TYPES = frozenset(
    {bool, int, float, complex, type(None), np.bool, np.int32, np.int64, np.float32, np.float64}
)
"""Values that travel without a pickle of their own, since they are small and immutable."""
MAX_CHUNK_BYTES = 1 << 20
"""A chunk's items exceed this only if there is one, and its results only by the last."""
ITEMS_KEY = "the items"
START_MARKER = "\N{INVISIBLE SEPARATOR}"
"""Written to stdout before each item of a chunk. Only output outlasts a rank's death."""
CHUNK_REPORT_TYPE = "chunk_report"
"""The type of a `DisplayOutput` whose content is `{"report": ChunkReport}`."""

type Item = tuple[int, tuple[Any, ...] | bytes]
"""An index, and scalar arguments or the pickle of any others."""
type Outcome = bool | int | float | complex | bytes | Failure | None
"""A scalar result, the pickle of any other, or why there is none."""


class ChunkRequest(NamedTuple):
    """How to run the items of one job."""

    seed: int
    """The same for all chunks of a map."""
    budget_seconds: float
    """No item starts later than this."""
    is_stateless: bool
    """Whether no item can observe another, so that they need no isolation."""
    formats_traceback: bool
    """Whether the first failure gets IPython's traceback, which takes milliseconds."""


class ChunkReport(NamedTuple):
    """Sent when a chunk stops starting items: before the job's end, if one is still running."""

    started_count: int
    outcomes: dict[int, Outcome]
    """By index, those that no earlier report had."""
    item_rate: float = 0
    """Items per second, without the cost of the job. With 0, the next chunk has one item."""
