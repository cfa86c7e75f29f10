"""The ranks' latest collectives as a Chrome trace, for Perfetto."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbdist.collectives.world import get_world

type Spans = list[tuple[float, float, float, str, int, int, int]]


def export_trace(path: str | os.PathLike[str] = "trace.json") -> Path:
    """A collective that writes the timeline of every rank's latest collectives to one file.

    Args:
        path: The Chrome trace that rank 0 writes. Perfetto opens it.

    Returns:
        The file's path.

    Example:
        nbdist.export_trace("step.json")
    """
    world = get_world()
    timelines = world.exchange_objects(get_local_spans(), "export_trace()")
    if world.rank == 0:
        write_trace(path, dict(enumerate(timelines)))
    return Path(path).expanduser()


def get_local_spans() -> Spans:
    host = get_world().host
    # Only the ranks of one machine share a monotonic clock.
    clock_offset = 0 if host.is_single_machine else time.time() - time.monotonic()
    multi_host_spans = list(host.remote_tracker.spans.copy()) if host.remote_tracker else []
    multi_host_channels = {channel for *_, channel, _ in multi_host_spans}
    spans: list[Any] = multi_host_spans + [
        span for span in host.state_table.get_spans() if span[5] not in multi_host_channels
    ]
    return [(span[0] + clock_offset, *span[1:]) for span in spans]


def write_trace(path: str | os.PathLike[str], timelines: Mapping[int, Spans]) -> Path:
    start_time = min((span[0] for spans in timelines.values() for span in spans), default=0)
    events = [
        event
        for rank, spans in timelines.items()
        for event in _generate_events(rank, spans, start_time)
    ]
    file = Path(path).expanduser()
    file.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    return file


def _generate_events(rank: int, spans: Spans, start_time: float) -> Iterator[dict[str, Any]]:
    """A rank is a process, and each of its groups a thread, since their calls may overlap."""
    yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    for channel, ranks in {(channel, ranks) for *_, channel, ranks in spans}:
        thread_name = {"name": f"group of {ranks}"}
        yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": channel, "args": thread_name}
    for begin, duration, wait_seconds, name, nbytes, channel, _ in sorted(spans):
        yield {
            "ph": "X",
            "name": name,
            "pid": rank,
            "tid": channel,
            "ts": round((begin - start_time) * 1e6, 3),
            "dur": round(duration * 1e6, 3),
            "args": {"bytes": nbytes, "waited_us": round(wait_seconds * 1e6, 3)},
        }
