"""Writes runs as one interactive HTML page, which `frontend/src/entries/page.ts` draws."""

import base64
import gzip
import hashlib
import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from nbdist.errors import NbdistError
from nbdist.tracking.redaction import redact_value
from nbdist.tracking.run import Run
from nbdist.tracking.summaries import list_metrics

from ...bundles import read_bundle
from ..data.comparison import (
    RunGroup,
    build_comparison_panels,
    describe_selection,
    group_runs,
    label_runs,
)
from ..data.frames import encode_frame
from ..data.media import MediaSeries, encode_media, list_artifacts, list_media_series
from ..data.run_table import Json, RunTable, infer_direction
from ..data.specs import LineSpec
from ..rank_tables import format_activity_html

_MIN_BIN_COUNT, _MAX_BIN_COUNT = 25, 10_000
_BYTES_PER_BIN = 250  # at most, after compression
_CHART_FRACTION = 0.4  # of the page's size
_BASE64_RATIO = 4 / 3

_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
  style-src 'unsafe-inline'; script-src 'sha256-{hash}'">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
  :root {{ color-scheme: light dark; }}
  body.nbdist-charts {{ max-width: 1600px; margin: auto; padding: 16px; }}
  body {{ background: var(--nbdist-background); }}
  h1 {{ margin: 0 2px 10px; font-size: 18px; font-weight: 600; overflow-wrap: anywhere; }}
  footer {{ margin: 12px 2px; color: var(--nbdist-muted); }}
</style>
<body class="nbdist-charts">
<h1>{title}</h1>
<noscript>This page needs JavaScript.</noscript>
<main></main>
<footer>{note}</footer>
<script type="text/plain" id="data">{data}</script>
<script type="module">{script}</script>
</html>
"""


class Page(NamedTuple):
    """`note` says what the size limit has excluded, if anything."""

    html: bytes
    note: str


def render_page(runs: Sequence[Run], max_bytes: int, is_grouped: bool = False) -> Page:
    """Returns a page of at most `max_bytes`, with as many points and media as fit.

    Raises:
        NbdistError: The charts do not fit even at the lowest resolution.
    """
    for run in runs:  # a secret may have become known since they were stored
        error = run.traceback.partition("\n")[0]  # the other lines quote the source
        run.params, run.name, run.traceback = redact_value((run.params, run.name, error))
    runs_by_label = {label: run for run, label in label_runs(runs).items()}
    script = read_bundle("page")
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()

    def fill_template(data: Json, note: str) -> Page:
        # Base64 has no "<", so no text of a run can end its element.
        encoded = base64.b64encode(gzip.compress(json.dumps(data).encode(), 4, mtime=0)).decode()
        fields = {"title": escape(title), "note": escape(note), "data": encoded}
        html = _PAGE_TEMPLATE.format(script=script, hash=script_hash, **fields)
        return Page(html.encode(errors="replace"), note)

    data = _encode_charts(runs_by_label, int(max_bytes * _CHART_FRACTION))
    data |= {"isGrouped": is_grouped, "media": []}
    page = fill_template(data, "")
    if (byte_count := len(page.html)) > max_bytes:
        raise NbdistError(
            f"the charts of these runs need {byte_count / 1e6:,.1f} MB, and the limit is "
            f"{max_bytes / 1e6:g} MB. Export fewer runs, or raise --max-size."
        )
    all_series = [series for items in list_media_series(runs_by_label).values() for series in items]
    media_bytes = (max_bytes - byte_count) / _BASE64_RATIO
    while all_series:  # compression is not predictable, so the first estimate may be too high
        data["media"], omitted_count = _encode_media(all_series, media_bytes)
        note = (
            f"{omitted_count:,} media values were left out, to stay within {max_bytes / 1e6:g} MB."
        )
        page = fill_template(data, note if omitted_count else "")
        if len(page.html) <= max_bytes or not data["media"]:
            break
        media_bytes *= 0.8
    return page


def _encode_charts(runs_by_label: Mapping[str, Run], max_bytes: int) -> Json:
    """Includes the charts of all runs, of their groups, and of each run by rank."""
    runs = list(runs_by_label.values())
    single_groups = group_runs(runs_by_label, False).groups
    groups = group_runs(runs_by_label, True).groups
    has_groups = len(groups) < len(runs)
    groups_by_scene = {group.runs[0].id: [group] for group in single_groups}
    groups_by_scene |= {"all": single_groups} if len(runs) > 1 else {}
    groups_by_scene |= {"grouped": groups} if has_groups else {}
    panels_by_scene = {
        key: build_comparison_panels(items, list_metrics(_list_runs(items)))
        for key, items in groups_by_scene.items()
    }
    lines = [line for panels in panels_by_scene.values() for item in panels for line in item.lines]
    bin_count = _choose_bin_count(lines, max_bytes)
    scenes = {}
    for key, items in groups_by_scene.items():
        header, data = encode_frame(panels_by_scene[key], bin_count=bin_count)
        first_run, *other_runs = _list_runs(items)
        activity_html = "" if other_runs else format_activity_html(first_run.activity)
        scenes[key] = {
            "charts": {"header": header, "message": "", "activityHtml": activity_html},
            "base64": base64.b64encode(data).decode(),
            "selection": describe_selection(items),
        }
    directions = {metric: infer_direction(metric) for metric in list_metrics(runs)}
    return {
        "table": RunTable().build_update(dict.fromkeys(runs), directions),
        "scene": scenes.pop("all" if len(runs) > 1 else runs[0].id),
        "groupedScene": scenes.pop("grouped", None),
        "scenesByRunId": scenes,
        "artifacts": [
            artifact | {"runId": run.id}
            for label, run in runs_by_label.items()
            for artifact in list_artifacts({label: run})
        ],
    }


def _choose_bin_count(lines: Sequence[LineSpec], max_bytes: int) -> int:
    """Returns the most bins per line that fit. A short line leaves more for the others."""
    point_counts = [
        max(len(points) // 3 for run in line.runs for points in run.series) for line in lines
    ]

    def estimate_bytes(bin_count: int) -> int:
        return _BYTES_PER_BIN * sum(min(count, bin_count) for count in point_counts)

    larger_counts = range(_MIN_BIN_COUNT + 1, _MAX_BIN_COUNT + 1)
    return _MIN_BIN_COUNT + bisect_right(larger_counts, max_bytes, key=estimate_bytes)


def _list_runs(groups: Sequence[RunGroup]) -> list[Run]:
    return [run for group in groups for run in group.runs]


def _encode_media(all_series: Sequence[MediaSeries], max_bytes: float) -> tuple[list[Json], int]:
    """Returns the cards that fit, and the number of the others.

    Each series' last value comes first, and then its others at ever closer, even intervals.
    """
    steps_by_series = [series.read_steps() for series in all_series]
    candidates = sorted(
        (-(distance & -distance) if distance else -float("inf"), series_index, index)
        for series_index, steps in enumerate(steps_by_series)
        for index, distance in enumerate(reversed(range(len(steps))))
    )
    cards: dict[tuple[int, int], Json] = {}
    for _, series_index, index in candidates:
        series = all_series[series_index]
        content = encode_media(series, index)
        if content["type"] == "message":  # it names a path on this host
            content["text"] = "The file is missing or damaged."
        elif content["type"] == "text":  # a secret may have become known since it was logged
            content["text"] = redact_value(content["text"])
        card = {"name": series.name, "runId": series.run.id, "rank": series.rank}
        card |= {"label": series.label, "color": series.color, "content": content}
        card["step"] = steps_by_series[series_index][index]
        max_bytes -= len(json.dumps(card)) / _BASE64_RATIO
        if max_bytes < 0:
            break
        cards[series_index, index] = card
    return [cards[key] for key in sorted(cards)], len(candidates) - len(cards)
