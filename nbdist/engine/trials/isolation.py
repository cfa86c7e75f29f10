"""Holds a sweep's code on a rank, and undoes what each trial changes."""

from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from nbdist.protocol.sweeps import CHOICES_KEY, CODE_KEY
from nbdist.serialization import SerializedPayload
from nbdist.serialization.bindings import bindings
from nbdist.serialization.rank_receivers import TrialReceiver
from nbdist.serialization.receiver import implicit_variables, pushed_checksums
from nbdist.system.scoped_state import preserve_mappings

from ..tasks import Objects, receive_payload
from .process import isolate_process_state
from .snapshot import Snapshot


@dataclass
class _LoadedCode:
    objects: Objects
    receiver: TrialReceiver
    snapshot: Snapshot


_loaded_code: list[_LoadedCode] = []
"""That of at most one sweep, which has reserved this rank."""


def load_code(shell: Any, payload: SerializedPayload, ranks: Sequence[int]) -> None:
    """The task that precedes a sweep's trials. It is a collective of `ranks`."""
    unload_code(shell)
    receiver = TrialReceiver(shell.user_ns)
    with _restore_variables(shell.user_ns):
        with receiver.enter_scope():
            objects = receive_payload(payload, ranks)
        code, choices = objects[CODE_KEY], objects.get(CHOICES_KEY, {})
        if isinstance(code, str):
            code = compile(shell.transform_cell(code), "<cell>", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with receiver.enter_trial(chain.from_iterable(choices.values())):
            snapshot = Snapshot(shell, [*choices.items(), (CODE_KEY, code)])
    _loaded_code.append(_LoadedCode(objects, receiver, snapshot))
    snapshot.generators.find_replicas(ranks)


def unload_code(_shell: Any) -> None:
    """The task that follows a sweep's trials."""
    if _loaded_code:
        _loaded_code.pop().snapshot.cleanups.close()


def get_snapshot() -> Snapshot:
    return _loaded_code[0].snapshot


def get_loaded_objects() -> Objects:
    return _loaded_code[0].objects


@contextmanager
def isolate_state(shell: Any, seed: int | None, seed_offset: int = 0) -> Iterator[Objects]:
    """Yields the objects of `load_code`, and on exit undoes what the block has changed.

    Args:
        shell: The rank's shell.
        seed: As for `nbdist.seed`. With None, the block uses and advances the rank's generators.
        seed_offset: Is added to this rank's number, so that blocks with one `seed` differ.
    """
    with ExitStack() as stack:
        stack.enter_context(_restore_variables(shell.user_ns))
        stack.enter_context(isolate_process_state(seed, seed_offset))
        # A magic such as `%time` records its statement as a cell does.
        records = (*vars(bindings).values(), implicit_variables, pushed_checksums)
        stack.enter_context(preserve_mappings(*records))
        objects = {}
        for code in _loaded_code:
            stack.enter_context(code.receiver.enter_trial(()))
            stack.enter_context(code.snapshot.enter_trial())
            if seed is not None:
                code.snapshot.generators.seed_generators(f"{seed} {seed_offset}")
            objects = code.objects
        yield objects


@contextmanager
def _restore_variables(namespace: Objects) -> Iterator[None]:
    variables = namespace.copy()
    try:
        yield
    finally:
        for name in namespace.keys() - variables.keys():
            del namespace[name]
        namespace.update(variables)
