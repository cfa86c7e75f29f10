"""The callback behind `report_to="nbdist"` in Transformers' `Trainer`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Real
from typing import Any

from transformers.integrations.integration_utils import rewrite_logs
from transformers.trainer_callback import TrainerCallback

from .api import exit_run, resume_run, start_run
from .lifecycle import get_logging_rank, get_open_run
from .metrics import log
from .params import normalize_params
from .redaction import redact_value
from .run import Run


class NbdistCallback(TrainerCallback):
    """Logs to the user's open run, or else to one that lasts for a call of `train`.

    A later call of `evaluate` resumes that run.
    """

    def __init__(self) -> None:
        self._is_in_call = False
        self._own_run: Run | None = None
        """The run that the current call has started."""
        self._training_run_id: str | None = None
        """The run of the latest call of `train`, if it started one and finished."""

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """The context of `train` or `evaluate`. The outermost one ends the run that it started."""
        if self._is_in_call:
            yield
            return
        self._is_in_call = True
        try:
            yield
        except BaseException as error:
            self._training_run_id = None
            self._end_call(error)
            raise
        self._end_call(None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._prepare_run(args, objects["model"])
        self._training_run_id = self._own_run.id if self._own_run else None

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **objects: Any) -> None:
        if self._is_in_call and not get_open_run():
            if self._training_run_id:
                # It may evaluate other weights or data than the training did at this step.
                self._own_run = resume_run(self._training_run_id, {}, is_implicit=True)
            if not self._own_run:  # also if that run was deleted, or its store is on another host
                self._prepare_run(args, objects["model"])
        if state.is_world_process_zero:  # the values are already reduced over the ranks
            values = {name: value for name, value in logs.items() if _is_scalar(value)}
            log(rewrite_logs(values), step=state.global_step)  # type: ignore[no-untyped-call]

    def _end_call(self, error: BaseException | None) -> None:
        run, self._own_run, self._is_in_call = self._own_run, None, False
        if run:
            exit_run(run, error)

    def _prepare_run(self, args: Any, model: Any) -> None:
        """Only rank 0 gives the name and parameters, since some arguments differ by rank."""
        is_first_rank = get_logging_rank() == 0
        params = _read_config(model) | args.to_dict() if is_first_rank else {}
        if run := get_open_run():
            new_params = {key: params[key] for key in params if key not in run.params}
            run.params.update(redact_value(normalize_params(new_params)))
        else:
            self._own_run = start_run(args.run_name if is_first_rank else None, params=params)


def track_trainer_call(callbacks: Iterable[object]) -> AbstractContextManager[None]:
    callback = next((each for each in callbacks if isinstance(each, NbdistCallback)), None)
    return callback.track_call() if callback else nullcontext()


def _read_config(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)  # a plain `nn.Module` may have none, or any object
    values = getattr(config, "to_dict", lambda: config)()
    return dict(values) if isinstance(values, Mapping) else {}


def _is_scalar(value: object) -> bool:
    """`compute_metrics` may also return text, lists and arrays."""
    return isinstance(value, Real) or math.prod(getattr(value, "shape", [0])) == 1
