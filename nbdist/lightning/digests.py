"""Hashes batches and attributes, for comparison between ranks."""

import hashlib
import io
import pickle
from types import FunctionType
from typing import Any

import torch


def compute_digest(value: object) -> bytes:
    """Equal values have equal digests, in any process."""
    with io.BytesIO() as file:
        pickler = _CanonicalPickler(file)
        pickler.fast = True  # no memo, which would tell equal objects from identical ones
        pickler.dump(value)
        return hashlib.blake2b(file.getvalue()).digest()


class _CanonicalPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Replaces what a pickle would store with an address, an order or an import path."""
        if isinstance(value, torch.Tensor):
            flat = value.detach().to_dense().cpu().flatten()
            packed = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return packed.numpy().tobytes()
        if isinstance(value, dict | set | frozenset):
            items = value.items() if isinstance(value, dict) else value
            return b"".join(sorted(map(compute_digest, items)))
        if isinstance(value, type | FunctionType):
            return value.__qualname__
        return None
