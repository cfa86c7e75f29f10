"""`load_checkpoint`, which reads and validates everything before it modifies anything."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from nbdist.errors import NbdistError
from nbdist.system import background_write
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_count
from nbdist.tracking import Run
from nbdist.tracking.attempts import rewind_log

from .. import sampler_positions
from ..backend.implicit_group import is_rank_process
from ..devices import device
from ..sampler import drop_samplers
from . import directories, states
from .files import CheckpointReader
from .peers import Peers
from .records import Entry


def load_checkpoint(run: Run | str | None = None, **objects: Any) -> dict[str, Any] | None:
    """Loads a run's newest checkpoint into `objects`. On the ranks it is a collective.

    On as many ranks as saved it, each gets its own state, values and random state back. On another
    number, or in the kernel, a data-parallel model or optimizer gets rank 0's state, and anything
    else must have been equal on all ranks.

    The next pass of each `ShardedSampler` continues at its saved position, unless a saved optimizer
    is left out, or `set_epoch` selects another epoch.

    Args:
        run: A `Run` or its id. By default, the current run.
        **objects: Any of the saved models, optimizers and objects with a `state_dict`, by name.

    Returns:
        The saved plain values by name, or None if the run has no checkpoint.

    Raises:
        NbdistError: A name is not in the checkpoint, or an object does not fit. Nothing is loaded.

    Example:
        >>> values = load_checkpoint(model=model, optimizer=optimizer) or {"step": 0}
    """
    peers, objects = Peers("load_checkpoint()"), dict(sorted(drop_samplers(objects).items()))

    def prepare_load() -> None:
        background_write.finish_write()
        for name, target in objects.items():
            if not hasattr(target, "load_state_dict"):
                raise TypeError(
                    f"{name}= must have a load_state_dict method, got {type(target).__name__}. "
                    f"A plain value is returned instead: load_checkpoint(...)[{name!r}]"
                )

    peers.gather_results(prepare_load)
    directory = peers.broadcast_result(lambda: directories.find_newest_checkpoint(run))
    if directory is None:
        sampler_positions.discard_pending_positions()
        return None
    load, guard = _Load(directory, objects, peers), InterruptGuard()
    peers.gather_results(load.read_states)
    try:
        guard.acquire_collectively(lambda: peers.gather_results(lambda: None))
        load.apply_states()
    finally:
        guard.release()
    return load.values


class _PartialValues(dict[str, Any]):
    """Plain values, without those for which this number of ranks has no answer."""

    def __init__(self, values: dict[str, Any], errors: dict[str, str]) -> None:
        super().__init__(values)
        self._errors = errors

    def __bool__(self) -> bool:
        """So that `load_checkpoint() or defaults` does not hide an error."""
        return True

    def __missing__(self, name: str) -> Any:
        raise NbdistError(self._errors[name]) if name in self._errors else KeyError(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self or name in self._errors else default


class _RankDependentError(NbdistError):
    """A state differs among the ranks that saved it, and the number of ranks has changed."""


class _Load:
    """One call's work on one rank."""

    def __init__(self, directory: Path, objects: dict[str, Any], peers: Peers) -> None:
        self._directory, self._objects, self._peers = directory, objects, peers
        self._states: dict[str, Any] = {}
        self.values: dict[str, Any] = {}

    def read_states(self) -> None:
        try:
            self._reader = CheckpointReader(self._directory)
            self._records = self._reader.read_records()
            self._is_same_size = len(self._records) == self._peers.size
            self._source_rank = self._peers.rank if self._is_same_size else 0
            self._entries = self._records[self._source_rank].entries
            self._read_entries()
        except NbdistError:
            raise
        except Exception as error:
            raise NbdistError(
                f"the checkpoint {self._directory} cannot be read ({type(error).__name__}: "
                f"{error}). If it is damaged, delete it to use the one before."
            ) from error

    def apply_states(self) -> None:
        """Models and optimizers are validated. Others may reject their state, so they go first."""
        kinds = {name: self._entries[name].kind for name in self._objects}
        previous_states = {}

        def apply_other_states() -> None:
            for name in (name for name in kinds if kinds[name] == "stateful object"):
                previous_states[name] = copy.deepcopy(self._objects[name].state_dict())
                self._objects[name].load_state_dict(self._states[name])

        try:
            self._peers.gather_results(apply_other_states)
        except BaseException:
            for name, state in previous_states.items():
                self._objects[name].load_state_dict(state)
            raise
        for kind in "model", "optimizer":  # an algorithm may read the weights
            for name in (name for name in kinds if kinds[name] == kind):
                states.set_state(self._objects[name], self._states.pop(name))
        self._restore_process_state()

    def _restore_process_state(self) -> None:
        record = self._records[self._source_rank]
        if self._is_same_size:
            record.random_state.restore_state()
        run_id = self._directory.parents[1].name
        rewind_log(run_id, record.log_position if self._is_same_size else None)
        # Without its optimizer, the caller evaluates or fine-tunes, and needs whole passes.
        if all(n in self._objects for n, e in self._entries.items() if e.kind == "optimizer"):
            positions = [record.sampler_positions for record in self._records]
            sampler_positions.restore_positions(positions, self._source_rank, record.shared_seed)
        else:
            sampler_positions.discard_pending_positions()

    def _read_entries(self) -> None:
        for name, target in self._objects.items():
            own_state = states.get_state(target)
            self._require_match(name, target, own_state)
            self._states[name] = self._read_state(
                name, states.find_templates(name, target, own_state)
            )
        errors = {}
        for name in (name for name, entry in self._entries.items() if entry.kind == "plain value"):
            try:
                self.values[name] = self._read_state(name, lambda _: None)
            except _RankDependentError as error:
                errors[name] = str(error)
        if errors:
            self.values = _PartialValues(self.values, errors)

    def _require_match(self, name: str, target: object, own_state: Any) -> None:
        if name not in self._entries:
            saved = ", ".join(f"{n} ({entry.kind})" for n, entry in self._entries.items())
            raise NbdistError(f"the checkpoint has no {name!r}. It has: {saved or 'no names'}")
        entry, kind = self._entries[name], states.get_kind(target)
        if difference := _describe_difference(
            entry, kind, states.describe_layout(target, own_state)
        ):
            raise NbdistError(
                f"{name}= does not match the checkpoint: {difference}. "
                "Build it as it was when it was saved, or leave it out."
            )

    def _read_state(self, name: str, find_template: Callable[[str], Tensor | None]) -> Any:
        state = self._read_rank_state(name, self._source_rank, find_template)
        if self._is_same_size or self._entries[name].is_data_parallel:
            return state
        target = self._objects.get(name)
        for rank in range(1, len(self._records)):
            other = self._read_rank_state(name, rank, find_template)
            if isinstance(target, Module):  # as in DDP, rank 0's buffers stand for all
                keys = {states.strip_wrappers(target, key) for key, _ in target.named_buffers()}
                other |= {key: state[key] for key in keys & state.keys()}
            if not states.are_states_equal(state, other):
                raise _RankDependentError(
                    f"{name!r} differed between ranks 0 and {rank} when it was saved, so it loads "
                    f"only on {format_rank_count(len(self._records))}. To load it elsewhere, make "
                    "it equal on all ranks before saving, as with nbdist.allreduce."
                )
        return state

    def _read_rank_state(
        self, name: str, rank: int, find_template: Callable[[str], Tensor | None]
    ) -> Any:
        record = self._records[rank]
        entry = record.entries[name]

        @functools.cache
        def read_tensor(key: str) -> Tensor:
            return self._reader.read_tensor(record.stored_keys.get(key, key), find_template(key))

        # A model copies its state to its own device.
        needs_device = is_rank_process() and entry.kind != "model"
        return states.unpickle_state(
            entry.pickled_state, read_tensor, device if needs_device else None
        )


def _describe_difference(entry: Entry, kind: str, layout: dict[str, str]) -> str | None:
    if kind != entry.kind:
        return f"its kind is {kind!r}, and the saved kind is {entry.kind!r}"
    for key in layout | entry.layout:
        own, saved = layout.get(key, "absent"), entry.layout.get(key, "absent")
        if own != saved and (own or saved == "absent"):
            return f"{key} is {own or 'present'} here, and {saved or 'present'} there"
    return None
