"""Tracking on a detached cluster, whose supervisor process is the one writer of its runs.

A client holds mirrors of those runs. Its `RunClient` polls the supervisor process's `RunServer`,
and each exchange carries the changes of both sides. So a slow or absent client delays nothing.
"""
