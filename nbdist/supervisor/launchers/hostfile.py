"""Parses host lists in MPICH's and Open MPI's syntax, and assigns ranks to the hosts."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .host_names import merge_host_aliases, resolve_addresses

type Hosts = Mapping[str, int | None]
"""The slot count by host name. None means that no count was given."""

_IGNORED_PATTERN = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?\*/|binding=\S*", re.DOTALL)
_GRID_ENGINE_PATTERN = re.compile(r"^(\S+\s+\d+)\s+\S+@\S+\s+\S+$")  # host, slots, queue, CPUs
_ENTRY_PATTERN = re.compile(
    # A number is a host only if it is an IPv4 address.
    r"(?P<name>\d+(?:\.\d+){3}|(?=[\d.-]*[^\W\d])\w[\w.@-]*)"
    r"(?:\s*:\s*(?P<colon_slots>\d+)|[\s,;]+(?P<column_slots>\d+)(?![^\s,;]))?"
    r"(?P<settings>(?:[\s:,;]+[\w-]+\s*=\s*[^\s:,;]+)*)(?:[\s,;]+|$)"
)
_FILE_NAME_PATTERN = re.compile(r"(host|machine|node|server|worker)s|file|list|\.[a-z]+$", re.I)
_SUMMARY_LABELS = ("total", "totals", "subtotal", "sum")
_SLOT_SETTINGS = ("slots", "cpu", "count")
_SLOT_LIMIT_SETTINGS = ("max_slots", "slots_max")
_TOPOLOGY_SETTINGS = ("boards", "sockets", "cores", "sockets_per_board", "cores_per_socket")
"""Open MPI binds ranks to CPUs by these. nbdist's ranks are not bound."""


class _Entry(NamedTuple):
    name: str
    slots: int | None
    has_labelled_slots: bool
    """True for `a:4` and `a slots=4`, which cannot be columns of a table."""


def parse_hosts(hosts: str | os.PathLike[str] | Hosts) -> dict[str, int | None]:
    """Takes `a:4,b:4`, the path of a hostfile, or slots by name. A repeated host adds slots."""
    entries = list(_read_entries(hosts))
    if not entries:
        raise ValueError(f"no host is named in hosts={hosts!r}")
    host_by_name = merge_host_aliases(entry.name for entry in entries)
    slots_by_host: dict[str, int | None] = {}
    for name, slots, _ in entries:
        if slots == 0:
            raise ValueError(f"host {name} has no slots; remove it from hosts")
        if (host := host_by_name[name]) in slots_by_host:
            slots = (slots_by_host[host] or 1) + (slots or 1)
        slots_by_host[host] = slots
    return slots_by_host


def assign_ranks_to_hosts(hosts: Hosts, world_size: int) -> dict[str, int]:
    """Returns rank counts by host, as even as the slots allow. None slots means no limit."""
    rank_counts = dict.fromkeys(hosts, 0)
    for _ in range(world_size):
        available_hosts = [
            name for name, slots in hosts.items() if slots is None or rank_counts[name] < slots
        ]
        if not available_hosts:
            slot_count = sum(rank_counts.values())
            raise ValueError(f"the hosts have {slot_count} slots, too few for {world_size} ranks")
        rank_counts[min(available_hosts, key=rank_counts.__getitem__)] += 1
    return {name: count for name, count in rank_counts.items() if count}


def is_local_host(name: str) -> bool:
    """Takes a name from `parse_hosts`, which replaces this machine's aliases."""
    return name == socket.gethostname()


def _read_entries(hosts: str | os.PathLike[str] | Hosts) -> Iterator[_Entry]:
    """Each line of a string is a hostfile's path or a list of hosts."""
    if isinstance(hosts, Mapping):
        for name, slots in hosts.items():
            yield from _parse_line(name if slots is None else f"{name}:{slots}")
        return
    for line in map(str.strip, os.fspath(hosts).splitlines()):
        if os.path.isfile(path := os.path.expanduser(line)):
            yield from _read_hostfile(Path(path))
            continue
        if not isinstance(hosts, str) or "/" in line:
            raise ValueError(f"there is no hostfile {line!r}")
        entries = list(_parse_line(_IGNORED_PATTERN.sub("", line)))
        for name, slots, _ in entries:
            if slots is None and _FILE_NAME_PATTERN.search(name) and not resolve_addresses(name):
                raise ValueError(
                    f"there is no hostfile {line!r}, and no host {name!r} in DNS. "
                    f"If that is an alias of ssh, add its slot count, as in {name}:4"
                )
        yield from entries


def _read_hostfile(path: Path) -> Iterator[_Entry]:
    """Refuses a line on which a further host cannot be told from an extra column."""
    text = _IGNORED_PATTERN.sub("", path.read_text(encoding="utf-8-sig", errors="replace"))
    text = text.replace('"', "")  # a spreadsheet may quote its cells
    lines = [_GRID_ENGINE_PATTERN.sub(r"\1", line.strip()) for line in text.splitlines()]
    rows = [(line, entries) for line in lines if (entries := list(_parse_line(line)))]
    for line, entries in rows:
        if len(entries) > 1 and not _is_host_list(entries, is_only_line=len(rows) == 1):
            raise ValueError(
                f"{entries[1].name!r} in the line {line!r} of {path} may be a host or an extra "
                "column. Write one host on each line, such as node1:4, and comment out a header"
            )
        if entries[0].name.lower() in _SUMMARY_LABELS and not resolve_addresses(entries[0].name):
            raise ValueError(f"the line {line!r} of {path} is a sum, not a host. Comment it out")
        yield from entries


def _is_host_list(entries: list[_Entry], is_only_line: bool) -> bool:
    """True for `a:4 b:4`, and for the output of `echo $NODES` if DNS knows the further names."""
    return all(entry.has_labelled_slots for entry in entries) or (
        is_only_line
        and all(entry.slots is None for entry in entries)
        and all(resolve_addresses(entry.name) for entry in entries[1:])
    )


def _parse_line(line: str) -> Iterator[_Entry]:
    remainder = line.strip(" \t,;")
    while remainder:
        if not (match := _ENTRY_PATTERN.match(remainder)):
            raise ValueError(
                f"{remainder!r} is not a host, such as node1, node1:4 or node1 slots=4"
                + f", in the line {line!r}" * (remainder != line)
            )
        slots = _parse_slots(match)
        yield _Entry(match["name"], slots, slots is not None and not match["column_slots"])
        remainder = remainder[match.end() :]


def _parse_slots(entry: re.Match[str]) -> int | None:
    """Returns the slot count of a match of `_ENTRY_PATTERN`, and validates its other settings."""
    name, limits = entry["name"], []
    counts = list(filter(None, entry.group("colon_slots", "column_slots")))
    for key, value in re.findall(r"([\w-]+)\s*=\s*([^\s:,;]+)", entry["settings"]):
        if (setting := key.lower().replace("-", "_")) in _SLOT_SETTINGS:
            counts.append(value)
        elif setting in _SLOT_LIMIT_SETTINGS:
            limits.append(value)
        elif setting == "ifhn":
            raise ValueError(
                f"host {name} has the unsupported setting {key}={value}. To select a network, "
                'use the host\'s name on it, or --mpi-args "-iface INTERFACE"'
            )
        elif setting not in _TOPOLOGY_SETTINGS:
            raise ValueError(
                f"host {name} has the unsupported setting {key}={value}. Write a slot count as "
                "slots=4, and set a user, a port or a key in ~/.ssh/config"
            )
    for value in counts + limits:
        if not value.isdecimal():
            raise ValueError(f"host {name} cannot have {value!r} slots")
    if len(set(map(int, counts))) > 1:
        raise ValueError(f"host {name} has the slot counts {' and '.join(counts)}; remove one")
    return next(map(int, counts + limits), None)
