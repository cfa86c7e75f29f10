"""Comet's implementation of `tracking.loggers.Logger`."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbdist.compat.comet_redaction import redact_outgoing_data
from nbdist.tracking.loggers import WriterState
lazy from nbdist.tracking.run import Run

lazy from .options import CometOptions, parse_comet_options, parse_resume_options
lazy from .redaction import create_redactor
lazy from .writer import CometWriter


class CometLogger:
    """It never imports the SDK, which only an uploader process, a proxy or the user does."""

    name = "comet"
    secret_call_pattern = r"comet_ml\.(?:login|init|start|API)|\bExperiment"

    def __init__(self) -> None:
        redact_outgoing_data(lambda: create_redactor())  # the lambda defers the lazy import

    def parse_options(self, value: object) -> CometOptions | None:
        return parse_comet_options(value)

    def parse_resume_options(self, value: object, keys: Mapping[int, str]) -> CometOptions | None:
        return parse_resume_options(value, keys)

    def create_writer(self, run: Run) -> CometWriter:
        return self.resume_writer(run, None)

    def resume_writer(self, run: Run, state: WriterState | None) -> CometWriter:
        options = run.logger_options[self.name]
        assert isinstance(options, CometOptions)
        return CometWriter(run, options, state)

    def create_resume_options(self, key: str) -> CometOptions:
        return CometOptions(key, resumes=True)

    def get_active_key(self) -> str | None:
        experiment = _get_running_experiment()
        return None if experiment is None or experiment.ended else experiment.get_key()

    def list_api_keys(self) -> Iterable[str | None]:
        return os.environ.get("COMET_API_KEY"), getattr(_get_running_experiment(), "api_key", None)


def _get_running_experiment() -> Any:
    return getattr(sys.modules.get("comet_ml"), "get_running_experiment", lambda: None)()
