"""Finds, starts and ends the supervisor processes of detached clusters.

- `registry`: the private directory with an entry for each name.
- `launch`: starts a supervisor process that outlives its parent.
- `server`: that process's main loop, with the idle timeout.
- `lifecycle`: looks clusters up, stops them, and cleans up after a supervisor that died.
"""
