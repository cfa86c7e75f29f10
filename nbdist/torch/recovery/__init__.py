"""Makes the ranks train one model again, after a failed job or a change on some ranks only.

- `base`: the algorithm, which `collectives.replicas` runs at the start of a job.
- `ddp`, `fsdp`, `plain`, `optim.replica`, `lightning.replica`: what differs by kind of training.
- `optimizers`, `schedules`, `scaling`: the state besides the weights.
- `copies`: copies of a model that were made before its first broadcast.
"""
