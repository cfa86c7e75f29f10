"""The transport for tensors on a GPU. `transport` checks and fuses a call, and a `backend` moves
its data: the device's own `process_group`, `slots` in memory that all ranks can address, or
`staging` in host memory.
"""
