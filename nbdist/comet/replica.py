"""Applies a run's deltas to an experiment of the SDK. Importing this imports the SDK."""

import pickle
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from nbdist.compat.comet_messages import enqueue_metric, get_counter_update
from nbdist.tracking.deltas import RunDelta
from nbdist.tracking.downsampling import Rows
from nbdist.tracking.run import LoggerCall, RunHeader
from nbdist.tracking.series import SeriesKey

from .assets import Asset, upload_asset
from .calls import RelayedMessage
from .json_values import convert_to_json_value
from .options import CometOptions


class RunReplica:
    """The copy of a run in the experiment of `rank`, which was created from `header`."""

    def __init__(
        self,
        experiment: Any,
        header: RunHeader,
        options: CometOptions,
        rank: int,
        report_warning: Callable[[str], None],
    ) -> None:
        self.run_name = header.name
        self._experiment, self._options, self._rank = experiment, options, rank
        self._report_warning = report_warning
        self._param_texts: dict[str, str] = {}
        self._epoch_changes: dict[int, list[tuple[float, Any]]] = defaultdict(lambda: [(0.0, None)])
        """By rank, the times at which its proxy's epoch was set, with the values."""

    def update_metadata(self, delta: RunDelta) -> None:
        """Sends only what has changed, so as not to revert what a proxy has set."""
        header = delta.header
        if delta.is_renamed:
            self.run_name = header.name
            self._experiment.set_name(self._options.format_experiment_name(header.name, self._rank))
        params = convert_to_json_value(header.params)  # empty if they are unchanged
        texts = {name: repr(value) for name, value in params.items()}  # NaN equals itself
        changed_names = [name for name in texts if texts[name] != self._param_texts.get(name)]
        self._experiment.log_parameters({name: params[name] for name in changed_names})
        self._param_texts |= texts

    def apply_calls(self, calls: Iterable[LoggerCall]) -> None:
        for call in calls:
            try:
                relayed_call = pickle.loads(call.pickled_call)
                relayed_call.apply_to_experiment(self._experiment)
            except Exception as error:
                self._report_warning(f"A call to Comet from rank {call.rank} failed: {error!r}")
                continue
            if isinstance(relayed_call, RelayedMessage):
                epoch = get_counter_update(relayed_call.message).get("epoch")
                if epoch not in (None, self._epoch_changes[call.rank][-1][1]):
                    self._epoch_changes[call.rank].append((relayed_call.timestamp, epoch))

    def log_asset(self, asset: Asset) -> None:
        try:
            upload_asset(self._experiment, asset, self._options)
        except Exception as error:  # the rest of the run must still be uploaded
            self._report_warning(f"Comet did not get {asset.name!r}: {error!r}")

    def log_points(self, points: dict[SeriesKey, Rows]) -> None:
        """Each point keeps its time, and gets the epoch that its rank had then."""
        for (name, rank), rows in points.items():
            metric_name = self._options.format_metric_name(name, rank)
            changes = self._epoch_changes[rank]
            for step, timestamp, value in rows.tolist():
                _, epoch = changes[bisect(changes, timestamp, key=itemgetter(0)) - 1]
                enqueue_metric(self._experiment, metric_name, value, int(step), epoch, timestamp)
        if last_rows := [rows[-1] for rows in points.values() if len(rows)]:
            self._experiment.set_step(int(max(last_rows, key=itemgetter(1))[0]))
