"""A trial's use of local ranks as GPU indices, with a simulated host of four GPUs."""

import pytest
from support import run_script

PROGRAM = """
from types import SimpleNamespace
import pytest, torch
from nbdist import NbdistError
from nbdist.engine import gpu_scope

selected, own_device = [], torch.device("cuda", 3)
torch.cuda.device_count, torch.cuda.set_device = lambda: 4, selected.append
DDP = torch.nn.parallel.DistributedDataParallel
DDP.__init__ = lambda self, module, device_ids, output_device: selected.append(device_ids)
host = SimpleNamespace(launch_local_rank=3)
gpu_scope.get_world = lambda: SimpleNamespace(local_rank=1, local_size=2, host=host)

class RemoteParameter(torch.nn.Parameter):
    device = torch.device("cuda", 1)

model = torch.nn.Linear(1, 1)
model.weight = RemoteParameter(model.weight.data)
with gpu_scope.keep_own_gpu():
    for device in 1, "cuda:1", 3, "cuda":
        torch.cuda.set_device(device)
    DDP(model, device_ids=[1])
    assert selected == [3, own_device, 3, "cuda", [3]], selected
    for place in model.float, lambda: torch.optim.SGD(model.parameters()):
        with pytest.raises(NbdistError, match="on cuda:1, but this rank's GPU is cuda:3"):
            place()

    from accelerate import PartialState
    from lightning.pytorch.accelerators import CUDAAccelerator

    assert CUDAAccelerator.get_parallel_devices([0, 1])[1] == own_device
    state = SimpleNamespace(device=None, distributed_type="MULTI_GPU", local_process_index=1)
    PartialState.set_device(state)
    assert state.device == selected[-1] == own_device
torch.cuda.set_device(1)
assert selected[-1] == 1
model.float()
"""


@pytest.mark.slow
def test_local_rank_selects_the_ranks_own_gpu():
    result = run_script(PROGRAM)
    assert result.returncode == 0, result.stderr
