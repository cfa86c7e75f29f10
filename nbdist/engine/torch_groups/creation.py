"""Creates a user's Gloo or NCCL group so that no rank blocks in torch for an absent peer."""

import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any

lazy import torch.distributed as dist
lazy from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from nbdist.collectives.diagnosis import get_call_site
from nbdist.collectives.group import Group, create_subgroup
from nbdist.collectives.world import get_world
from nbdist.collectives.world_scopes import register_world_scope
from nbdist.compat import torch_groups
from nbdist.core import RankState
from nbdist.system import accelerator
from nbdist.system.blocking_calls import start_call, wait_for_call
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.scoped_state import replace_attributes
lazy from nbdist.collectives.transports.device.store import create_store

from .any_source import AnySourceWork
from .guard import GroupGuard, create_peer_exit_error, record_connections
from .monitor import GroupMonitor

_CALL_NAME = "the creation of a process group"


class GroupFactory:
    """Puts each new group whose ranks are those of the current world under `monitor`."""

    def __init__(self, monitor: GroupMonitor) -> None:
        self._monitor = monitor
        self._pid = os.getpid()
        self._guards = weakref.WeakKeyDictionary[Any, GroupGuard]()

    def install_patches(self) -> None:
        torch_groups.intercept_group_creation(self._initialize_default_group, self._create_group)
        torch_groups.replace_group_splitting(self._is_guarded_device_group)
        torch_groups.wrap_any_source_receives(self._wrap_any_source_work)
        register_world_scope(lambda: replace_attributes(self._monitor, default_guard=None))

    def _is_guarded_device_group(self, process_group: Any) -> bool:
        return process_group in self._guards and self._guards[process_group].has_device_library

    def _wrap_any_source_work(self, process_group: Any, work: Any) -> Any:
        guard = self._guards.get(process_group)
        return AnySourceWork(work, guard.raise_if_aborted) if guard else work

    def _initialize_default_group(
        self, initialize: Callable[..., None], arguments: dict[str, Any]
    ) -> None:
        """Replaces an existing default group, which the exit of a script's process would have."""
        if os.getpid() != self._pid:
            return initialize(**arguments)
        if self._uses_world_rendezvous(arguments):
            # torch's own store would keep an earlier group's keys, and listen on all interfaces.
            world = get_world()
            arguments.update(
                init_method=None, store=create_store(world), rank=world.rank, world_size=world.size
            )
        if dist.is_initialized():
            dist.destroy_process_group()
        return initialize(**arguments)

    def _uses_world_rendezvous(self, arguments: dict[str, Any]) -> bool:
        scheme, _, location = (arguments["init_method"] or "env://").partition("://")
        if arguments["store"] is not None or arguments["backend"] == "fake" or "?" in location:
            return False
        placement = [
            os.environ.get(name.upper(), "") if arguments[name] == -1 else str(arguments[name])
            for name in ("rank", "world_size")
        ]
        is_world = placement == [str(get_world().rank), str(get_world().size)]
        return is_world and scheme in ("env", "tcp")

    def _create_group(self, create: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        world, subgroup_ranks = get_world(), arguments["global_ranks_in_group"]
        if not self._should_guard(arguments):
            return create(**arguments)
        ranks = subgroup_ranks or world.ranks
        members = world if len(ranks) == world.size else create_subgroup(world.host, sorted(ranks))
        status_store = self._get_status_store(members)
        proposal = uuid.uuid4().hex, arguments["group_name"]
        with InterruptGuard() as interrupts:
            proposals = interrupts.acquire_collectively(
                lambda: members.exchange_objects(proposal, _CALL_NAME)
            )
            # torch numbers its groups, and a failed job may have created one on only some ranks.
            token, name = max(proposals, key=lambda proposal: (len(proposal[1]), proposal[1]))
            torch_groups.reserve_group_name(name)
            arguments.update(group_name=name, store=PrefixStore(token, arguments["store"]))
            with record_connections(members) as connections:
                if torch_groups.list_backend_names(arguments["backend"]) == {"gloo"}:
                    process_group, store = create(**arguments)
                else:
                    process_group, store = _create_device_group(
                        create, arguments, members, interrupts
                    )
            guard = self._guards[process_group] = GroupGuard(
                process_group,
                ranks,
                members,
                PrefixStore(token, status_store),
                connections,
                self._monitor.add_active_guard,
            )
            if not subgroup_ranks:
                self._monitor.default_guard = guard
        return process_group, store

    def _should_guard(self, arguments: dict[str, Any]) -> bool:
        world = get_world()
        if ranks := arguments["global_ranks_in_group"]:
            placement = dist.get_rank(), dist.get_world_size()
        else:
            placement, ranks = (arguments["group_rank"], arguments["group_size"]), world.ranks
        return (
            os.getpid() == self._pid
            and placement == (world.rank, world.size)
            and world.rank in ranks
            and len(ranks) > 1
            and torch_groups.list_backend_names(arguments["backend"]) <= _list_guarded_backends()
        )

    def _get_status_store(self, members: Group) -> Any:
        """A collective, since a failed job may have created the store on only some ranks."""
        # It outlives groups, since one rank serves a store that spans hosts.
        stores, key = members.host.cache, (GroupFactory, members.ranks)
        if not all(members.exchange_objects(key in stores, _CALL_NAME)):
            stores.pop(key, None)
            stores[key] = create_store(members)
        return stores[key]


def _list_guarded_backends() -> set[str]:
    defaults = dist.Backend.default_device_backend_map
    return {"gloo", defaults.get(accelerator.get_device_type(), "nccl")}


def _create_device_group(
    create: Callable[..., Any],
    arguments: dict[str, Any],
    members: Group,
    interrupts: InterruptGuard,
) -> Any:
    """Unlike Gloo, a device's library neither notices a dead peer nor survives its timeout."""
    device = accelerator.get_current_device()  # only the thread that initializes it selects it
    arguments["timeout"] = torch_groups.DEVICE_LIBRARY_TIMEOUT

    def check_members() -> None:
        interrupts.raise_if_interrupted()
        states = {rank: members.host.get_rank_state(rank) for rank in members.ranks}
        running = RankState.RUNNING, RankState.FINISHED
        if absent := {rank: state for rank, state in states.items() if state not in running}:
            raise create_peer_exit_error(_CALL_NAME, get_call_site(), absent)

    with torch_groups.disable_watchdog():
        call = start_call(accelerator.bind_to_current_stream(device, lambda: create(**arguments)))
        return wait_for_call(call, check_members)
