"""`nbdist.comet.experiment`."""

from typing import Any

from nbdist.errors import NbdistError
from nbdist.tracking.lifecycle import get_logging_rank, get_open_run


def experiment() -> Any:
    """Gives access to the Comet experiment of the open run. Any rank may log to it.

    The first call in a process imports Comet's SDK.

    Returns:
        A proxy, which is a `comet_ml.CometExperiment` with this rank's step, epoch and context.

    Example:
        nbdist.start_run(comet=True)
        nbdist.comet.experiment().log_text("a sample")
    """
    run = get_open_run()
    if not (run_options := run and run.logger_options.get("comet")):
        raise NbdistError("no run with Comet is open; first call nbdist.start_run(comet=True)")
    from .proxy import get_run_proxy

    proxy = get_run_proxy(run_options.get_rank_key(get_logging_rank()))
    proxy.prepare_call()
    return proxy
