"""Looks up detached clusters, stops them, and cleans up after a supervisor process that died."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil

from nbdist.engine.process_tree import kill_processes, list_process_trees
from nbdist.errors import ClusterError
from nbdist.system.polling import wait_until

from .registry import (
    ClusterEntry,
    get_version,
    list_names,
    normalize_name,
    read_entry,
    try_lock_entry,
    write_entry,
)

ID_VARIABLE = "NBDIST_CLUSTER_ID"
"""Marks all processes of a cluster, so that a reused pid is never mistaken for one of them."""
POLL_SECONDS = 0.02
_wait_until = partial(wait_until, interval_seconds=POLL_SECONDS)

_RESPONSE_TIMEOUT_SECONDS = 5  # until a supervisor process acknowledges SIGTERM
_STOP_TIMEOUT_SECONDS = 60  # for the ranks' exit handlers, the run store and Comet
_ORPHAN_TIMEOUT_SECONDS = 10  # for the controller to end the ranks, and salloc its job


def list_clusters() -> list[ClusterEntry]:
    """Lists this user's detached clusters on this host.

    Returns:
        Ordered by name, records with fields such as `name`, `size`, `state` and `has_client`.

    Example:
        >>> [(entry.name, entry.state) for entry in nbdist.list_clusters()]
        [('train', 'busy')]
    """
    return [entry for entry in list_entries() if entry.state != "ended"]


def list_entries() -> list[ClusterEntry]:
    """Includes the clusters that have ended."""
    return [entry for name in list_names() if (entry := refresh_entry(name))]


def refresh_entry(name: str) -> ClusterEntry | None:
    """Reads an entry. If its supervisor process has died, ends what is left, and records that."""
    if not read_entry(name):
        return None
    with try_lock_entry(name) as lock:
        entry = read_entry(name)
    if lock is None or not entry or entry.state == "ended":
        return entry
    if entry.end_reason:
        return _record_end(entry)
    _end_orphans(entry)
    reason = "ended because its supervisor process died, or the host restarted"
    with suppress(OSError, IndexError):
        last_line = entry.log_path.read_text(errors="replace").strip().splitlines()[-1]
        reason += f" (the last line of {entry.log_path} is {last_line!r})"
    return _record_end(replace(entry, end_reason=reason))


def refresh_cluster(entry: ClusterEntry) -> ClusterEntry:
    """Unlike `refresh_entry`, disregards a later cluster with the same name."""
    current = refresh_entry(entry.name)
    if current and current.id == entry.id:
        return current
    return replace(entry, state="ended", end_reason="has ended")


def find_entry(name: str | None) -> ClusterEntry:
    """Returns the running cluster `name`, or the only one. Else raises an error that says why."""
    entry = None if name is None else refresh_entry(normalize_name(name))
    if entry and entry.state != "ended":
        return entry
    entries = list_entries()
    running_entries = [other for other in entries if other.state != "ended"]
    running_names = ", ".join(other.name for other in running_entries)
    if name is None and len(running_entries) == 1:
        return running_entries[0]
    if name is None and running_entries:
        raise ClusterError(f"several detached clusters are running; name one of: {running_names}")
    if name is None:
        latest_entry = max(entries, key=lambda other: other.start_time, default=None)
        detail = f": {describe_end(latest_entry)}" if latest_entry else "."
        message = f"no detached cluster is running on this host{detail}"
    else:
        message = describe_end(entry) if entry else f"no cluster is named {name!r} on this host."
    remedy = f"Running: {running_names}." if running_names else _format_start_hint(name or "NAME")
    raise ClusterError(f"{message}\n{remedy}")


def require_same_version(entry: ClusterEntry) -> None:
    if entry.version != get_version():
        raise ClusterError(
            f"the cluster {entry.name!r} runs {entry.version}, but this is {get_version()}. "
            f"Attach with that version, or end the cluster with `nbdist stop {entry.name}`."
        )


def describe_end(entry: ClusterEntry) -> str:
    text = f"the cluster {entry.name!r} {entry.end_reason}"
    if entry.unreported_failure and not entry.is_end_expected:
        text = f"{text}. Its last job had failed:\n{entry.unreported_failure.rstrip()}"
    elif "\n" not in text:
        text = f"{text.rstrip('.')}."
    return "\n".join([text, *entry.read_notices()])


def explain_lost_connection(entry: ClusterEntry) -> str:
    """Returns why the supervisor process closed a connection, after cleaning up if it died."""
    _wait_until(lambda: refresh_cluster(entry).end_reason, _RESPONSE_TIMEOUT_SECONDS)
    if (entry := refresh_cluster(entry)).end_reason:
        return f"{describe_end(entry)}\n{_format_start_hint(entry.name)}"
    return (
        f"the connection to the cluster {entry.name!r} was lost; "
        f"`%distributed attach {entry.name}` opens a new one"
    )


def stop_daemon(entry: ClusterEntry) -> bool:
    """Ends a cluster of any version. Returns False if its supervisor process had to be killed."""

    def has_state(*states: str) -> bool:
        return refresh_cluster(entry).state in states

    _wait_until(lambda: has_state("ended") or refresh_cluster(entry).pid, _STOP_TIMEOUT_SECONDS)
    if supervisor := _find_supervisor(entry):
        with suppress(psutil.NoSuchProcess):
            supervisor.terminate()
            supervisor.resume()
    if _wait_until(lambda: has_state("stopping", "ended"), _RESPONSE_TIMEOUT_SECONDS):
        _wait_until(lambda: has_state("ended"), _STOP_TIMEOUT_SECONDS)
    if has_state("ended"):
        return True
    kill_processes([supervisor] if supervisor else [])
    _end_orphans(entry)
    reason = "was killed, because it did not respond to a request to stop"
    acknowledge_end(replace(entry, end_reason=reason))
    return False


def acknowledge_end(entry: ClusterEntry) -> None:
    """Stops `nbdist clusters` and the next start from mentioning a cluster that has ended."""
    _record_end(replace(entry, is_end_expected=True))


def _format_start_hint(name: str) -> str:
    return f"`%distributed start --name {name.strip()} --detach` starts a new one."


def _record_end(entry: ClusterEntry) -> ClusterEntry | None:
    """Returns the name's entry, which may belong to a new cluster by now."""
    with try_lock_entry(entry.name) as lock:
        current = read_entry(entry.name)
        if lock is not None and current and current.id == entry.id:
            current = replace(entry, state="ended", has_client=False)
            with suppress(OSError):  # the disk is full
                write_entry(current, current.directory)
        return current


def _find_supervisor(entry: ClusterEntry) -> psutil.Process | None:
    with suppress(psutil.Error):
        if _is_member(process := psutil.Process(refresh_cluster(entry).pid), entry):
            return process
    return None


def _end_orphans(entry: ClusterEntry) -> None:
    """They end by themselves, which also frees other hosts, unless the controller has died too."""

    def list_orphans() -> list[psutil.Process]:
        return [process for process in psutil.process_iter() if _is_member(process, entry)]

    if not _wait_until(lambda: not list_orphans(), _ORPHAN_TIMEOUT_SECONDS):
        kill_processes(list_process_trees(list_orphans()))


def _is_member(process: psutil.Process, entry: ClusterEntry) -> bool:
    """Excludes this process, and Comet's uploaders, which exit once they have sent everything."""
    with suppress(psutil.Error):
        return (
            process.environ().get(ID_VARIABLE) == entry.id
            and process != psutil.Process()
            and "nbdist.comet.uploader" not in " ".join(process.cmdline())
        )
    return False
