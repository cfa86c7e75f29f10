"""Metrics: logging them on the ranks, and keeping them as runs.

`metrics.log` appends to the run that `context` selects. From there a run takes one of three paths:

- On a cluster's rank, `sender` reads its deltas, and the kernel's `collector` merges them.
- In a script with several ranks, `script` saves each rank's share.
- In a kernel or a single process, it goes straight to the `registry`.

The registry hands runs to the `saver`, which writes the `store`, and to the external `loggers`.
"""

lazy from .api import end_run, register_logger_key, start_run
lazy from .artifact_logging import log_artifact
lazy from .listing import find_run, last_run, runs
lazy from .media.histogram import Histogram
lazy from .media.image import Image
lazy from .media.text import Text
lazy from .metrics import log
lazy from .run import Run
lazy from .trace import export_trace

__all__ = [
    "Histogram",
    "Image",
    "Run",
    "Text",
    "end_run",
    "export_trace",
    "find_run",
    "last_run",
    "log",
    "log_artifact",
    "register_logger_key",
    "runs",
    "start_run",
]
