"""Optimizers and schedulers are found without a heap scan, however they were created."""

import copy
import gc
import inspect
import pickle
import sys
from types import SimpleNamespace

import cloudpickle
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nbdist.serialization.references import find_instances, track_instances


def test_copied_and_unpickled_objects_are_found_without_a_scan(monkeypatch):
    for cls in Optimizer, LRScheduler, DistributedDataParallel:
        find_instances(cls)  # torch may have been imported before nbdist
    monkeypatch.delattr(gc, "get_objects")
    original = ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1)]))  # skips its base's __init__
    copies = copy.copy(original), copy.deepcopy(original), pickle.loads(cloudpickle.dumps(original))
    for scheduler in original, *copies:
        assert scheduler in find_instances(LRScheduler)
        assert scheduler.optimizer in find_instances(Optimizer)
    find_instances(DistributedDataParallel)
    assert list(inspect.signature(LRScheduler).parameters) == ["optimizer", "last_epoch"]


def test_earlier_instances_are_found_and_not_retained(monkeypatch):
    class Tracked:
        pass

    monkeypatch.setitem(sys.modules, "tracked", SimpleNamespace(Tracked=Tracked))
    earlier = Tracked()
    track_instances("tracked:Tracked")
    later = Tracked()
    assert set(find_instances(Tracked)) == {earlier, later}
    del earlier, later
    assert find_instances(Tracked) == []
