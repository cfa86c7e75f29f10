"""Tables with a row for each rank: its activity during a job, and the status of its process."""

import statistics
from collections.abc import Mapping, Sequence

from nbdist.supervisor.status import RankStatus
from nbdist.system.rank_format import format_ranks
from nbdist.tracking.activity import Activity, find_stragglers

from ..formatting import format_duration, format_megabytes
from .data.colors import TEXT_COLOR, get_rank_color
from .tables import RichCell, TableRow, create_legend_cell, format_html_table, format_text_table

_MAX_ACTIVITY_ROWS = 16
_MAX_LISTED_STRAGGLERS = 4
_BAR_WIDTH_PIXELS = 180


def format_activity_html(activity_by_rank: Mapping[int, Activity]) -> str:
    return format_html_table(*_build_activity_table(activity_by_rank)) if activity_by_rank else ""


def format_activity_text(activity_by_rank: Mapping[int, Activity]) -> str:
    return format_text_table(*_build_activity_table(activity_by_rank)) if activity_by_rank else ""


def format_status_table(statuses: Sequence[RankStatus]) -> str:
    """Returns the table of `%distributed status`."""
    header = ["rank", "host", "pid", "device", "threads", "memory", "state"]
    has_gpu = any(status.gpu for status in statuses)
    if has_gpu:
        header += ["GPU", "GPU memory"]
    rows = []
    for status in statuses:
        row = [str(status.rank), status.host, str(status.pid), status.device, status.threads]
        row += [format_megabytes(status.memory), status.state]
        if gpu := status.gpu:
            gpu_memory = f"{format_megabytes(gpu.memory)} of {format_megabytes(gpu.capacity)}"
            row += [f"{gpu.load:.0%}", gpu_memory]
        elif has_gpu:
            row += ["", ""]
        rows.append(row)
    return format_text_table(header, rows)


def describe_straggler(activity_by_rank: Mapping[int, Activity]) -> str:
    """Returns a sentence about the ranks that the others wait for, or "" if there are none."""
    if not (stragglers := find_stragglers(activity_by_rank)):
        return ""
    seconds = {rank: activity.computing for rank, activity in activity_by_rank.items()}
    durations = [format_duration(seconds.pop(rank)) for rank in stragglers]
    if len(stragglers) == 1:
        statement = f"is the straggler: it computed for {durations[0]}"
    elif len(stragglers) <= _MAX_LISTED_STRAGGLERS:
        items = [
            f"{text} (rank {rank})"
            for rank, text in sorted(zip(stragglers, durations, strict=True))
        ]
        statement = f"are stragglers: they computed for {', '.join(items[:-1])} and {items[-1]}"
    else:
        duration_range = " to ".join(dict.fromkeys([durations[-1], durations[0]]))
        statement = f"are stragglers: they computed for {duration_range}"
    median_duration = format_duration(statistics.median(seconds.values()))
    return (
        f"{format_ranks(stragglers).capitalize()} {statement}, against {median_duration} elsewhere."
    )


def _build_activity_table(
    activity_by_rank: Mapping[int, Activity],
) -> tuple[TableRow, list[TableRow], str]:
    """Returns the header, the rows of the slowest ranks, and the caption."""
    slowest_first = sorted(activity_by_rank, key=lambda rank: -activity_by_rank[rank].computing)
    max_seconds = max(activity.seconds for activity in activity_by_rank.values()) or 1
    rows = [
        _build_activity_row(rank, activity_by_rank[rank], _BAR_WIDTH_PIXELS / max_seconds)
        for rank in sorted(slowest_first[:_MAX_ACTIVITY_ROWS])
    ]
    has_gpu = any(activity.gpu_memory for activity in activity_by_rank.values())
    header = [name for name in rows[0] if has_gpu or "GPU" not in name]
    caption = describe_straggler(activity_by_rank)
    if omitted_count := len(activity_by_rank) - len(rows):
        caption = f"{caption} {omitted_count} faster ranks are not listed.".strip()
    return header, [[row[name] for name in header] for row in rows], caption


def _build_activity_row(
    rank: int, activity: Activity, pixels_per_second: float
) -> dict[str, str | RichCell]:
    padding_pixels = _BAR_WIDTH_PIXELS + 10 - activity.seconds * pixels_per_second
    bar_html = (
        _format_bar_segment(activity.computing * pixels_per_second, get_rank_color(rank))
        + _format_bar_segment(activity.waiting * pixels_per_second, f"{TEXT_COLOR}40")
        + _format_bar_segment(padding_pixels, "transparent")
    )
    total_seconds = activity.seconds or 1
    return {
        "rank": create_legend_cell(get_rank_color(rank), str(rank)),
        "state": activity.state,
        "CPU": f"{activity.cpu / total_seconds:.0%}",
        "memory": format_megabytes(activity.memory),
        "GPU": f"{activity.gpu / total_seconds:.0%}",
        "GPU memory": format_megabytes(activity.gpu_memory),
        "computing": RichCell(bar_html, format_duration(activity.computing)),
        "waiting": f"{format_duration(activity.waiting)} ({activity.waiting / total_seconds:.0%})",
    }


def _format_bar_segment(width_pixels: float, color: str) -> str:
    css = f"display:inline-block;height:9px;width:{width_pixels:.1f}px;background-color:{color}"
    return f'<span style="{css}"></span>'
