"""Objects that leave the ranks and return, through the kernel or through a restart."""

import pytest

import nbdist

CLASS_DEFINITIONS = """
import enum
class Phase(enum.Enum): TRAIN = 1
class Progress:
    owner = nbdist.rank()
    def __init__(self): self.phase = Phase.TRAIN
progress = Progress()
"""
CLASS_CHECKS = "checks = type(progress) is Progress, progress.phase is Phase.TRAIN, progress.owner"


def assert_round_trip_keeps_classes(cluster):
    assert [progress.owner for progress in cluster.pull("progress")] == [0, 1]
    cluster.push(progress=cluster.pull("progress", rank=0))
    cluster.execute(CLASS_CHECKS)
    assert cluster.pull("checks") == [(True, True, 0), (True, True, 1)]


def test_instance_that_is_pushed_back_has_each_ranks_own_class(two_rank_cluster):
    for _ in range(2):
        two_rank_cluster.execute(CLASS_DEFINITIONS)
        assert_round_trip_keeps_classes(two_rank_cluster)


@pytest.mark.slow
def test_restart_keeps_class_identity_and_guards_an_optimizer_without_its_model(private_cluster):
    private_cluster.execute(CLASS_DEFINITIONS)
    private_cluster.execute("""
        import torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """)
    private_cluster.restart(keep=["progress", "Progress", "Phase", "optimizer"])
    assert_round_trip_keeps_classes(private_cluster)
    private_cluster.execute("import torch; model = torch.nn.Linear(1, 1)")
    with pytest.raises(nbdist.CellError, match="optimizer was pushed or kept without its model"):
        private_cluster.execute("model(torch.ones(1)).backward(); optimizer.step()")
