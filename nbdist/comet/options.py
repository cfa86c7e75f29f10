"""The options of `start_run(comet=...)`."""

import hashlib
import importlib.util
import os
import re
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.tracking.context import is_cluster_rank
from nbdist.tracking.params import normalize_text

_OPTION_NAMES = ("project", "workspace", "per_rank", "key")
_KEY_PATTERN = re.compile(r"[A-Za-z0-9]{32,50}")
MAX_METRIC_NAME_LENGTH = 100  # the SDK truncates a longer name


def select_comet_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith("COMET_") and value}


def _get_rank_variables() -> dict[str, str]:
    """Empty in a script, whose ranks would send each other the API key in clear."""
    return select_comet_variables(os.environ) if is_cluster_rank() else {}


@dataclass(frozen=True)
class CometOptions:
    """One run's Comet settings."""

    key: str
    """Chosen by nbdist, so that it is known at once, and also if the SDK fails."""
    resumes: bool
    project: str | None = None
    workspace: str | None = None
    per_rank: bool = False
    extends_archive: bool = False
    """Whether the run's previous writer has created the experiment."""
    variables: Mapping[str, str] = field(default_factory=_get_rank_variables, repr=False)
    """The COMET_* environment of the cluster's rank that started the run, if one did."""

    def get_rank_key(self, rank: int) -> str:
        """Derived from `key`, so that rank 0's key is enough to resume all experiments."""
        if rank == 0 or not self.per_rank:
            return self.key
        return hashlib.sha256(f"{self.key}/{rank}".encode()).hexdigest()[:32]

    def format_experiment_name(self, run_name: str, rank: int) -> str:
        return f"{run_name} (rank {rank})" if self.per_rank else run_name

    def format_metric_name(self, name: str, rank: int) -> str:
        """Comet's metrics have no rank, so in a shared experiment it goes into the name.

        A name that is too long ends in its hash, so that neither names nor ranks are merged.
        """
        suffix = "" if self.per_rank else f"/rank{rank}"
        if len(name + suffix) <= MAX_METRIC_NAME_LENGTH:
            return name + suffix
        return f"{name[:80]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}{suffix}"


def parse_comet_options(value: object) -> CometOptions | None:
    if not isinstance(value, Mapping):
        if value not in (True, False, None):
            raise TypeError(f"comet must be True, or a dict with any of {_OPTION_NAMES}")
        return parse_comet_options({}) if value else None
    if not importlib.util.find_spec("comet_ml"):
        raise ImportError(f"Comet's SDK is missing: {sys.executable} -m pip install comet_ml")
    for name in value.keys() - set(_OPTION_NAMES):
        remedy = ". Set COMET_API_KEY, or run `comet login`" * (name == "api_key")
        raise TypeError(f"comet has no option {name!r}, only {_OPTION_NAMES}{remedy}")
    options: dict[str, Any] = {
        name: bool(option) if name == "per_rank" else normalize_text(option)
        for name, option in value.items()
        if option is not None
    }
    if (key := options.pop("key", None)) is None:
        return CometOptions(uuid.uuid4().hex, resumes=False, **options)
    if not _KEY_PATTERN.fullmatch(key.strip()):
        raise ValueError("the key of a Comet experiment is 32 to 50 letters and digits")
    return CometOptions(key.strip(), resumes=True, **options)


def parse_resume_options(value: object, keys: Mapping[int, str]) -> CometOptions | None:
    """Continues the experiments with these `keys` by rank, unless `value` is False."""
    options = CometOptions(keys.get(0, ""), resumes=True, per_rank=len(set(keys.values())) > 1)
    # The keys of experiments that the user has started on several ranks are unrelated.
    are_derived = all(options.get_rank_key(rank) == key for rank, key in keys.items())
    if value is False or not (are_derived and _KEY_PATTERN.fullmatch(options.key)):
        return parse_comet_options(value)
    given = dict(value) if isinstance(value, Mapping) else {}
    return parse_comet_options({"key": options.key, "per_rank": options.per_rank} | given)
