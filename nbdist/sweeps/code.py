"""Identifies a sweep's code, a function or the text of a cell, and sends it to the ranks."""

from itertools import chain
from typing import Any

from nbdist.cluster import Cluster
from nbdist.cluster.submission import (
    JobOptions,
    create_foreground_context,
    fetch_task_results,
    run_task,
)
from nbdist.engine.code_digests import CodeDigester, digest_rank_code
from nbdist.engine.tasks import RESULT_KEY
from nbdist.engine.trials import load_code
from nbdist.engine.trials.parameters import describe_unread_parameter
from nbdist.protocol.search import Search
from nbdist.protocol.sweeps import CHOICES_KEY, CODE_KEY
from nbdist.serialization import serialize_objects
from nbdist.service.loaded_code import release_loaded_code


def compute_code_digests(cluster: Cluster, code: Any, search: Search) -> dict[str, str]:
    """Includes the code in the space, and the code that only the ranks have."""
    digester, is_cell = CodeDigester(), isinstance(code, str)
    if not is_cell:
        digester.add_value(CODE_KEY, code)
    for choice in chain.from_iterable(search.get_choices().values()):
        if callable(choice) and (name := getattr(choice, "__qualname__", "")):
            digester.add_value(name, choice)
    cell_arguments = (code, search.parameter_names) if is_cell else ("", ())
    [result] = fetch_task_results(
        cluster._service,
        JobOptions(cluster._select_ranks()[:1]),
        digest_rank_code,
        digester.missing_names,
        *cell_arguments,
    )
    rank_digests: dict[str, str] = result[RESULT_KEY]
    return rank_digests | digester.digests


def send_code(cluster: Cluster, code: Any, search: Search) -> None:
    """The ranks keep it until the sweep ends, so that its trials need no client."""
    service, ranks = cluster._service, cluster._select_ranks()
    objects = {CODE_KEY: code, CHOICES_KEY: search.get_choices()}
    with serialize_objects(objects, service.endpoint) as payload:
        try:
            run_task(service, JobOptions(ranks), load_code, payload, ranks)
            if isinstance(code, str):
                _check_cell_parameters(cluster, code, search)
        except BaseException:
            release_loaded_code(service, ranks, create_foreground_context(False, ranks))
            raise


def _check_cell_parameters(cluster: Cluster, text: str, search: Search) -> None:
    options = JobOptions(cluster._select_ranks()[:1])
    [result] = fetch_task_results(
        cluster._service, options, describe_unread_parameter, text, search.parameter_names
    )
    if message := result[RESULT_KEY]:
        raise ValueError(message)
