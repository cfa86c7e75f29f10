"""Comet as an external logger. Each experiment has one writer, to which ranks' calls are relayed.

`nbdist.start_run(comet=True)` sends a run to one experiment. In place of True, a dict may give:

    project, workspace: Where the experiment is created.
    per_rank: True for an experiment for each rank.
    key: The key of an experiment to resume.
"""

lazy from .run_experiment import experiment

__all__ = ["experiment"]
