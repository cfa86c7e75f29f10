"""Data-parallel training of PyTorch models. Importing it registers the backend "nbdist".

- `optimizer`: `DistributedOptimizer`, whose parts are in `optim/`.
- `algorithms/`: the values of its `algorithm` argument, and how to add one.
- `backend/`: the `torch.distributed` backend.
- `checkpoints/`: `save_checkpoint` and `load_checkpoint`.
- `recovery/`: makes the ranks' replicas equal again after a failed job.
- `transfer/`: replicated and sharded objects in a push, a pull or a restart.
- `state`, `sparse`, `sampler`, `batch_norm`, `devices`: what both kinds of training use.
- `partitions`, `data_fingerprint`, `sampler_positions`, `predictions`: the parts of the sampler.
- `library_hooks`: the checks of other libraries' samplers and gradient averaging.
- `world_scope`: what a trial or task must not share with the notebook.
"""

from nbdist.collectives.world_scopes import register_world_scope

from .algorithms import Algorithm, dequantise, quantise, quantised_mean
from .backend import init
from .batch_norm import SyncBatchNorm
from .devices import device
from .optim.loss import reduce_loss
from .optimizer import DistributedOptimizer
from .sampler import ShardedSampler
from .state import broadcast_optimizer_state, broadcast_parameters
from .world_scope import isolate_training_state
lazy from .checkpoints import load_checkpoint, save_checkpoint

__all__ = [
    "Algorithm",
    "DistributedOptimizer",
    "ShardedSampler",
    "SyncBatchNorm",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "dequantise",
    "device",
    "init",
    "load_checkpoint",
    "quantise",
    "quantised_mean",
    "reduce_loss",
    "save_checkpoint",
]

register_world_scope(isolate_training_state)
