"""The parts of `DistributedOptimizer`, in the order in which a backward pass reaches them.

- `backward`: autograd hooks that detect each gradient and the end of the pass.
- `averager`: counts passes, and decides when gradients are averaged.
- `reducer`: runs the allreduce of each `bucket`: one `in_place_bucket`, or `flat_bucket`s.
- `replica`: holds the averager, and keeps weights and optimizer state equal between ranks.

`overlap` decides whether buckets are reduced during the pass, and `options` validates the
constructor's arguments. `owner` finds a model that was not passed.
Each step compares `hyperparameters`, synchronizes `buffers` and tries `fusion`. `joining` carries
state through `join`, and `plateaus` checks its schedulers. `loss` and `loss_totals` implement
`reduce_loss`.
"""
