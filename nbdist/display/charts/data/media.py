"""Selects the images, histograms and text that the media viewer shows, and reads only those."""

import base64
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from nbdist.errors import NbdistError
from nbdist.tracking.media.artifacts import assign_unique_names
from nbdist.tracking.media.histogram import Histogram
from nbdist.tracking.media.image import Image
from nbdist.tracking.run import Run

from .colors import get_rank_color, get_run_color
from .run_table import Json

_MAX_CARD_COUNT = 24
_DEFAULT_OPEN_COUNT = 4
_MAX_DEFAULT_RANK_COUNT = 4
_MAX_HISTOGRAM_BINS = 512
_MAX_TEXT_LENGTH = 100_000


class MediaSelection(TypedDict, total=False):
    """What the user has chosen for one name, as in `frontend/src/media/types.ts`."""

    isOpen: bool
    step: int | None
    """None follows the latest step."""
    rank: int | None
    """None shows all ranks."""


class MediaSeries(NamedTuple):
    """One rank's media of one name."""

    run: Run
    name: str
    rank: int
    label: str
    color: str

    def count_points(self) -> int:
        """Includes superseded points, so it changes whenever the series does."""
        try:
            return len(self.run.media_points[self.name, self.rank]) // 3
        except NbdistError:  # the run's file is damaged, or has just been deleted
            return 0

    def read_steps(self) -> list[int]:
        return self.run.get_media_steps(self.name, self.rank) if self.count_points() else []


class MediaFeed:
    """Builds the updates of one `MediaViewer`. Each has only the sections that have changed."""

    def __init__(self) -> None:
        self._selections: dict[str, MediaSelection] = {}
        self._sent_keys: dict[str, object] = {}
        self._sent_outline: Json | None = None

    def select_media(self, name: str, selection: MediaSelection) -> None:
        self._selections[name] = selection
        self._sent_keys.pop(name, None)  # the viewer waits for a reply

    def reset_updates(self) -> None:
        """Makes the next update complete, for a new view."""
        self._sent_keys, self._sent_outline = {}, None

    def build_update(self, runs_by_label: Mapping[str, Run]) -> Json | None:
        """Returns a `MediaUpdate`, or None if the viewer is up to date."""
        series_by_name = list_media_series(runs_by_label)
        outline = {"names": list(series_by_name), "artifacts": list_artifacts(runs_by_label)}
        sections, keys = [], dict[str, object]()
        for index, (name, all_series) in enumerate(series_by_name.items()):
            selection = _get_default_selection(index, all_series) | self._selections.get(name, {})
            keys[name] = selection["isOpen"] and [
                (series.label, series.rank, series.count_points()) for series in all_series
            ]
            if keys[name] != self._sent_keys.get(name):
                sections.append(_build_section(all_series, selection))
        if not sections and outline == self._sent_outline:
            return None
        self._sent_keys, self._sent_outline = keys, outline
        return outline | {"sections": sections}


def list_media_series(runs_by_label: Mapping[str, Run]) -> dict[str, list[MediaSeries]]:
    """Returns them by name. A single run's are labelled and colored by rank."""
    series_by_name: dict[str, list[MediaSeries]] = {}
    for run_label, run in runs_by_label.items():
        has_ranks = any(rank for _, rank in list(run.media_points))
        for name, rank in sorted(run.media_points, key=lambda key: key[1]):
            label, color = (
                (f"rank {rank}", get_rank_color(rank))
                if len(runs_by_label) == 1
                else (run_label + f", rank {rank}" * has_ranks, get_run_color(run.id))
            )
            series_by_name.setdefault(name, []).append(MediaSeries(run, name, rank, label, color))
    return series_by_name


def _get_default_selection(section_index: int, all_series: list[MediaSeries]) -> MediaSelection:
    ranks = {series.rank for series in all_series}
    has_few_cards = len(all_series) <= _MAX_DEFAULT_RANK_COUNT
    # Otherwise a run that lacks the lowest rank would seem to have no media.
    lowest_rank_count = sum(series.rank == min(ranks) for series in all_series)
    shows_all = has_few_cards or lowest_rank_count < len({series.run for series in all_series})
    return {
        "isOpen": section_index < _DEFAULT_OPEN_COUNT,
        "step": None,
        "rank": None if shows_all else min(ranks),
    }


def list_artifacts(runs_by_label: Mapping[str, Run]) -> list[Json]:
    return [
        {"run": label, "name": name, "size": artifact.size, "step": artifact.step}
        for label, run in runs_by_label.items()
        for name, artifact in assign_unique_names(list(run.artifacts)).items()
    ]


def encode_media(series: MediaSeries, index: int) -> Json:
    """Returns a `MediaContent`. A file that cannot be read becomes a message."""
    try:
        value = series.run.read_media(series.name, series.rank, index)
    except NbdistError as error:
        return {"type": "message", "text": str(error)}
    if isinstance(value, Image):
        return {"type": "image", "base64": base64.b64encode(value.png).decode()}
    if isinstance(value, Histogram):
        starts = np.arange(0, len(value.counts), -(-len(value.counts) // _MAX_HISTOGRAM_BINS))
        return {
            "type": "histogram",
            "counts": np.add.reduceat(value.counts, starts).tolist(),
            "edges": np.nan_to_num(value.edges[[*starts, -1]]).tolist(),
            "nonFiniteCount": value.nonfinite_count,
        }
    omitted_count = len(value.text) - _MAX_TEXT_LENGTH
    note = f"\n… and {omitted_count:,} more characters" if omitted_count > 0 else ""
    return {"type": "text", "text": value.text[:_MAX_TEXT_LENGTH] + note}


def _build_section(all_series: list[MediaSeries], selection: MediaSelection) -> Json:
    """Each series shows what it logged at its last step up to the selected one."""
    ranks = sorted({series.rank for series in all_series})
    rank = selection["rank"] if selection["rank"] in ranks else None
    shown_series = [s for s in all_series if selection["isOpen"] and rank in (None, s.rank)]
    steps_by_series = {series: series.read_steps() for series in shown_series}
    all_steps = sorted(set[int]().union(*steps_by_series.values()))
    last_step = selection["step"]
    cards: list[tuple[MediaSeries, int, int]] = []
    for series, steps in steps_by_series.items():
        step = max((s for s in steps if last_step is None or s <= last_step), default=None)
        cards += [(series, index, s) for index, s in enumerate(steps) if s == step]
    return {
        "name": all_series[0].name,
        "selection": selection,
        "steps": all_steps,
        "ranks": ranks,
        "cardCount": len(cards),
        "cards": [
            {"label": s.label, "color": s.color, "step": step, "content": encode_media(s, index)}
            for s, index, step in cards[:_MAX_CARD_COUNT]
        ],
    }
