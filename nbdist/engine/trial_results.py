"""Streams what a trial returns into its run's directory, so that no other process holds it."""

import pickle
import sys
import uuid
from collections.abc import Buffer

from nbdist.collectives.world import get_world
from nbdist.errors import NbdistError
from nbdist.serialization.pickling import Pickler
from nbdist.serialization.reducers import Reducer
from nbdist.serialization.transfers import skip_reduction, use_reducer
from nbdist.tracking.media.files import ArtifactChunk, ArtifactCommit, RunFiles
from nbdist.tracking.outcome import RESULT_PATH
from nbdist.tracking.trials import get_trial_run
lazy from nbdist.torch.transfer.rules import TransferRules

_CHUNK_BYTES = 4 << 20


def save_trial_result(value: object) -> None:
    """Saves rank 0's `value` as a pull would copy it. All ranks call it, for a sharded model.

    Raises:
        NbdistError: `value` cannot be pickled.
    """
    if value is None or not (run := get_trial_run()):
        return
    reduce_object: Reducer = skip_reduction
    if "torch" in sys.modules:
        rules = TransferRules({"result": value}, is_restart=False)
        rules.gather_tensors()
        reduce_object = rules.reduce_object
    if get_world().rank:
        return
    pickler = Pickler(upload := _Upload(run.files))
    pickler.includes_cell_sources = False  # the store holds them only redacted
    try:
        with use_reducer(reduce_object):
            pickler.dump(value)
    except BaseException as error:
        run.files.add_operations([ArtifactCommit(upload.id)])
        if not isinstance(error, Exception):
            raise
        raise NbdistError(
            f"the trial ran, and its metrics are saved, but the {type(value).__name__} that it "
            f"returned cannot be pickled: {error}. Return None, or only what can be pickled, such "
            "as numbers or model.state_dict()."
        ) from None
    run.files.add_operations([ArtifactCommit(upload.id, RESULT_PATH, upload.size)])
    run.result_size = upload.size


class _Upload:
    """A binary file whose content becomes operations on `files`."""

    def __init__(self, files: RunFiles) -> None:
        self.id, self.size = uuid.uuid4().hex, 0
        self._files = files

    def write(self, data: Buffer) -> None:
        view = pickle.PickleBuffer(data).raw()  # flat, also for an array in Fortran order
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = bytes(view[start : start + _CHUNK_BYTES])
            name = RESULT_PATH.rpartition("/")[2]
            self._files.add_operations([ArtifactChunk(self.id, name, self.size, chunk)])
            self._files.limit_backlog()
            self.size += len(chunk)
