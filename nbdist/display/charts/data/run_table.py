"""The rows of the interactive table of runs: differing parameters, and best and last values."""

import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal

from nbdist.errors import NbdistError
from nbdist.tracking.run import Run
from nbdist.tracking.summaries import compute_mean, summarize_series

from ...formatting import abbreviate_text
from .run_params import (
    FlatParams,
    find_differing_params,
    format_param_titles,
    format_param_values,
    read_flat_params,
)

type Direction = Literal["min", "max"]
type Json = dict[str, Any]

_MAX_PARAM_LENGTH = 200
_MAX_TRACEBACK_LENGTH = 3000
_WORD_PATTERN = re.compile(r"mAP|IoU|[FfRr]\d|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MINIMIZED_WORDS = {"loss", "error", "err"}
_MAXIMIZED_WORDS = {
    *("accuracy", "acc", "top", "precision", "recall", "f1", "r2", "auc", "auroc", "ap", "map"),
    *("iou", "miou", "dice", "bleu", "rouge", "meteor", "psnr", "ssim", "ndcg", "mrr", "mcc"),
    *("score", "reward", "return", "returns", "success", "win", "match", "elbo", "likelihood"),
    *("correlation", "pearson", "spearman", "throughput", "speed", "speedup", "fps", "mfu"),
}


def infer_direction(metric: str) -> Direction:
    """Infers from its name whether `metric` is maximized. By default it is minimized."""
    words = {word.lower() for word in _WORD_PATTERN.findall(metric)}
    is_rate = "per" in words and bool(words & {"s", "sec", "second"}) and "step" not in words
    is_maximized = (is_rate or words & _MAXIMIZED_WORDS) and not words & _MINIMIZED_WORDS
    return "max" if is_maximized else "min"


class RunTable:
    """Builds the updates of one table in the browser. Each has only the rows that have changed."""

    def __init__(self) -> None:
        self._versions: dict[Run, object] = {}
        self.params: dict[Run, FlatParams] = {}
        self._param_columns: dict[str, list[str]] = {}
        self._layout_key: object = None
        self._rows: dict[str, Json] = {}

    def build_update(
        self,
        versions: Mapping[Run, object],
        directions: Mapping[str, Direction],
        hidden_ranks: Collection[int] = (),
        is_complete: bool = True,
    ) -> Json:
        """Returns a `TableUpdate`, as in `frontend/src/table/types.ts`.

        Args:
            versions: For each run, oldest first, a value that changes whenever the run does.
            directions: The metrics that get columns.
            hidden_ranks: The ranks that are left out of the means.
            is_complete: Whether to include the rows that an earlier update had.
        """
        changed_runs = {
            run for run, version in versions.items() if self._versions.get(run, self) != version
        }
        params = {
            run: read_flat_params(run) if run in changed_runs else self.params[run]
            for run in versions
        }
        has_new_params = list(params.items()) != list(self.params.items())
        if has_new_params:
            self._param_columns = _build_param_columns(list(params.values()))
        layout_key = list(directions), set(hidden_ranks)
        has_new_layout = layout_key != self._layout_key
        previous_rows, rows = self._rows, {}
        for index, run in enumerate(versions):
            row = previous_rows.get(run.id, {})
            if has_new_layout or run in changed_runs:
                cells = [_summarize_metric(run, metric, hidden_ranks) for metric in directions]
                row = row | _describe_run(run) | {"metrics": cells}
            if has_new_params:
                texts = [column[index] for column in self._param_columns.values()]
                row = row | {"number": index + 1, "params": texts}
            rows[run.id] = row
        self._versions, self.params = dict(versions), params
        self._layout_key, self._rows = layout_key, rows
        update = {
            "params": list(self._param_columns),
            "metrics": [{"name": name, "direction": directions[name]} for name in directions],
            "rows": [
                row for key, row in rows.items() if is_complete or row != previous_rows.get(key)
            ],
        }
        has_new_ids = is_complete or rows.keys() != previous_rows.keys()
        return update | {"ids": list(rows)} if has_new_ids else update


def _describe_run(run: Run) -> Json:
    name, traceback = str(run.name), run.traceback if run.status == "failed" else ""
    if len(traceback) > _MAX_TRACEBACK_LENGTH:
        length = _MAX_TRACEBACK_LENGTH // 2
        traceback = (
            f"{traceback[:length]}\n… (all of it is in run.traceback)\n{traceback[-length:]}"
        )
    sweep = run.sweep and {
        "id": run.sweep.id,
        "name": name.removesuffix(f" trial {run.sweep.number}"),
    }
    row = {"id": run.id, "name": name, "status": run.status, "started": run.started}
    return row | {"sweep": sweep, "traceback": traceback}


def _build_param_columns(params_by_run: list[FlatParams]) -> dict[str, list[str]]:
    return {
        title: [
            text if len(text) < _MAX_PARAM_LENGTH else abbreviate_text(text, _MAX_PARAM_LENGTH)
            for text in format_param_values(params_by_run, path)
        ]
        for path, title in format_param_titles(find_differing_params(params_by_run)).items()
    }


def _summarize_metric(run: Run, metric: str, hidden_ranks: Collection[int]) -> Json | None:
    """Each value is a mean of the ranks' own, which needs none of a stored run's points."""
    ranks = [rank for rank in run.ranks(metric) if rank not in hidden_ranks]
    summaries = []
    with suppress(NbdistError):  # format 1 has no summaries, and its points may be damaged
        summaries = [summarize_series(run, (metric, rank)) for rank in ranks]
    if not summaries:
        return None
    means = {
        "last": compute_mean([summary.last_value for summary in summaries]),
        "min": compute_mean([summary.minimum for summary in summaries]),
        "max": compute_mean([summary.maximum for summary in summaries]),
    }
    return {name: mean if math.isfinite(mean) else json.dumps(mean) for name, mean in means.items()}
