"""How training state moves in a push, a pull or a restart.

- `replacement`: a pushed model replaces one that is being trained.
- `replicated`: DDP and wrapped optimizers, whose state is equal on all ranks.
- `sharded`: DTensors and FSDP2 models, which move whole.
- `rules`: the pickling rules of one transfer, composed of those two.
- `orphaned_optimizers`: guards an optimizer that arrives without its model.
- `classification`, `global_state`: what `restart --keep-all` and `max_restarts` must preserve.
"""
