"""Writes and reads a checkpoint's files with the parts of `torch.distributed.checkpoint`.

Its `save` would make collectives, which could interleave with training's. Here each rank writes
its file and a list of its contents, and the last to finish merges the lists and commits.
"""

import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from . import directories
from .chunks import Chunk
from .records import RankRecord

_RECORD_PREFIX = ".rank"


class _ChunkPlanner(DefaultSavePlanner):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__()
        self._data = {MetadataIndex(chunk.key, chunk.offsets): chunk.data for chunk in chunks}
        self.items = list(map(_create_write_item, chunks))

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._data[write_item.index]


def encode_record(record: RankRecord, rank: int) -> Chunk:
    data = torch.frombuffer(bytearray(pickle.dumps(record)), dtype=torch.uint8)
    return Chunk(f"{_RECORD_PREFIX}{rank}", (len(data),), (0,), data)


def write_chunks(partial: Path, chunks: Sequence[Chunk], rank: int, size: int) -> None:
    """Writes one of `size` ranks' share. After an error, the whole checkpoint is absent."""
    try:
        if rank == 0:
            directories.remove_other_partial_directories(partial)
        # Copying ahead would initialise the GPU.
        writer = FileSystemWriter(partial, per_thread_copy_ahead=0)
        planner = _ChunkPlanner(chunks)
        plan = writer.prepare_global_plan([SavePlan(planner.items)] * size)[rank]
        results = writer.write_data(plan, planner).wait()
        paths = [partial / f"contents-{peer}" for peer in range(size)]
        paths[rank].write_bytes(pickle.dumps((plan, results)))
        if directories.count_finished_ranks(partial) == size:
            plans, all_results = zip(*(pickle.loads(p.read_bytes()) for p in paths), strict=True)
            writer.finish(create_default_global_save_plan(list(plans))[1], list(all_results))
            for path in paths:
                path.unlink()
            directories.commit_directory(partial)
    except FileNotFoundError:
        raise OSError("its directory was removed, as after another rank's failed write") from None
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)
        # torch.save replaces a stream's error by one about its position.
        raise error.__context__ or error from None


class CheckpointReader:
    """Reads the checkpoint in `directory`, without collectives."""

    def __init__(self, directory: Path) -> None:
        self._reader = FileSystemReader(directory)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)

    def read_records(self) -> list[RankRecord]:
        """Returns them by rank."""
        size = sum(key.startswith(_RECORD_PREFIX) for key in self._metadata.state_dict_metadata)
        tensors = (self.read_tensor(f"{_RECORD_PREFIX}{rank}") for rank in range(size))
        return [pickle.loads(tensor.numpy().data) for tensor in tensors]

    def read_tensor(self, key: str, template: Tensor | None = None) -> Tensor:
        """Returns a new tensor: sharded like `template` if that is a DTensor, else on the CPU."""
        tensor = self._allocate_tensor(key, template)
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: tensor}, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    def _allocate_tensor(self, key: str, template: Tensor | None) -> Tensor:
        metadata = self._metadata.state_dict_metadata[key]
        assert isinstance(metadata, TensorStorageMetadata)
        if isinstance(template, DTensor) and template.shape == metadata.size:
            return torch.empty_like(template, dtype=metadata.properties.dtype)
        return torch.empty(metadata.size, dtype=metadata.properties.dtype, device="cpu")


def _create_write_item(chunk: Chunk) -> WriteItem:
    bounds = ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.data.shape)
    properties = TensorProperties(chunk.data.dtype)
    return WriteItem(
        MetadataIndex(chunk.key, chunk.offsets),
        WriteItemType.SHARD,
        tensor_data=TensorWriteData(bounds, properties, torch.Size(chunk.global_shape)),
    )
