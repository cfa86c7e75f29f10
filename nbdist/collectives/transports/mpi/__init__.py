"""The transport for groups that span hosts. docs/protocol.md explains its guarantees.

`network` sends messages through MPI, `remote_ranks` tracks the ranks of other hosts, `relay` routes
one call through the host leaders, and `transport` builds the collectives on that.
"""
