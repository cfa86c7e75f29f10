"""The transports that move a group's data. All implement the interface in `base`.

| Transport       | Moves                           | Selected by             |
|-----------------|---------------------------------|-------------------------|
| `shared_memory` | NumPy arrays within one host    | `Host.create_transport` |
| `mpi`           | NumPy arrays between hosts      | `Host.create_transport` |
| `device`        | GPU tensors                     | `Group.get_transport`   |

A new transport is a module or package here, plus a branch in one of those two methods. It imports
neither `Group` nor `Host`: its constructor receives what it needs, such as a `GroupLayout`.
"""
