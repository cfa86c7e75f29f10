"""A text summary of a run, for front ends that show no plot."""

from collections.abc import Mapping

import numpy as np

from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_mean

from ..formatting import abbreviate_names, format_numbers, format_numbers_by_key
from .data.final_values import compute_final_value

_MAX_LISTED_RANKS = 8
_MAX_LISTED_NAMES = 10


def format_run_summary(run: Run) -> str:
    """Lists each metric's latest values and, if it is noisy, the means of its last points."""
    lines, metrics = [run.name], run.metrics
    for metric, name in zip(metrics, abbreviate_names(metrics, 60), strict=True):
        latest_by_rank = run.latest(metric)
        latest_text = _format_rank_values(latest_by_rank)
        final_text = _format_rank_values(
            {rank: compute_final_value(run.read_points((metric, rank))) for rank in latest_by_rank}
        )
        lines.append(f"  {name}: {latest_text}")
        if final_text != latest_text:
            lines.append(f"    averaged over the last points: {final_text}")
    return "\n".join([*lines, *_list_file_lines(run)])


def _list_file_lines(run: Run) -> list[str]:
    """The latest step of each name of media, and the names of the artifacts."""
    lines, names = [], run.media_names[:_MAX_LISTED_NAMES]
    for name, label in zip(names, abbreviate_names(names, 60), strict=True):
        step = max(run.read_points((name, rank), "media")[-3] for rank in run.get_media_ranks(name))
        lines.append(f"  {label}: step {step:.0f}")
    if artifact_names := list(dict.fromkeys(artifact.name for artifact in list(run.artifacts))):
        labels = abbreviate_names(artifact_names[:_MAX_LISTED_NAMES], 60)
        lines.append(f"  artifacts: {', '.join(labels)}")
    if omitted_count := sum(len(n[_MAX_LISTED_NAMES:]) for n in (run.media_names, artifact_names)):
        lines.append(f"  and {omitted_count:,} more names of media and artifacts")
    return lines


def _format_rank_values(value_by_rank: Mapping[int, float]) -> str:
    """Lists the values by rank or, for many ranks, their mean and range."""
    values = list(value_by_rank.values())
    if len(values) <= _MAX_LISTED_RANKS:
        texts = format_numbers_by_key(value_by_rank).items()
        return "  ".join(f"[{rank}] {text}" for rank, text in texts)
    mean, low, high = format_numbers(
        [compute_mean(values), float(np.fmin.reduce(values)), float(np.fmax.reduce(values))]
    )
    return f"mean {mean} over {len(values)} ranks, from {low} to {high}"
