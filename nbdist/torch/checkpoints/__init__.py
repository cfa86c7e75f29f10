"""`save_checkpoint` and `load_checkpoint`, in the format of `torch.distributed.checkpoint`.

- `saving`, `loading`: the two calls, whose collectives go through `peers`.
- `states`: converts a user's object to tensors by key and an `Entry` (`records`), and back.
- `replication`: which tensors are equal on all ranks, and so are written once.
- `chunks`: decides which rank writes what, and stages it. `files`: writes and reads that.
- `directories`: numbers, commits and prunes a run's checkpoints.
"""

from .loading import load_checkpoint
from .saving import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
