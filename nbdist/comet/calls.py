"""What a proxy sends to the process that holds the experiment, and how that process applies it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from nbdist.compat.comet_messages import enqueue_message


class RelayedMessage(NamedTuple):
    """A message that the SDK has created in the calling process."""

    message: Any
    timestamp: float
    inherited_counters: Collection[str]

    def apply_to_experiment(self, experiment: Any) -> None:
        enqueue_message(experiment, self.message, self.inherited_counters)


class RelayedMethodCall(NamedTuple):
    """A call of a method that needs the experiment's connection."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: dict[str, Any]
    """The experiment's context, step and epoch for the duration of the call."""

    def apply_to_experiment(self, experiment: Any) -> None:
        previous_attributes = {name: getattr(experiment, name) for name in self.attributes}
        vars(experiment).update(self.attributes)
        try:
            getattr(experiment, self.method)(*self.args, **self.kwargs)
        finally:
            vars(experiment).update(previous_attributes)
