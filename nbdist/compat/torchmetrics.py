"""A patch of torchmetrics, whose `compute()` hides a collective. This does not import it."""

from typing import Any

from nbdist.errors import PeerError
from nbdist.system.method_hooks import wrap_method


def explain_failed_syncs() -> None:
    """Adds torchmetrics' own remedy to the error of a metric that only some ranks compute."""

    def gather_states(original: Any, metric: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            original(metric, *args, **kwargs)
        except PeerError as error:
            error.args = (
                f"{error}. {type(metric).__name__}.compute() combines the states of all ranks. "
                "For this rank's state alone, create the metric with sync_on_compute=False",
            )
            raise

    wrap_method("torchmetrics.metric:Metric._sync_dist", gather_states)
