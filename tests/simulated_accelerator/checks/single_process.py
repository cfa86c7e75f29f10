"""A program that checks the device against the CPU. It exits with the number of failures."""

import contextlib
import copy
import io
import pickle
import signal
import sys
import threading
import traceback

import pytest
import torch
from torch import nn
from torch.testing import assert_close
lazy import lightning


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.convolution = nn.Sequential(
            nn.Conv1d(5, 5, 3, padding=1, bias=False), nn.BatchNorm1d(5)
        )
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, 10)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.encoder(self.convolution(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def train_model(device, optimizer_type, **options):
    torch.manual_seed(0)
    model, tokens = Model().to(device), torch.randint(10, (4, 5)).to(device)
    optimizer = optimizer_type(model.parameters(), **options)
    scaler = torch.amp.GradScaler(tokens.device.type)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model(tokens)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    with torch.inference_mode():
        return model.state_dict(), model.eval()(tokens)


def check_lazy_initialization():
    calls = []
    torch.get_device_module()._lazy_call(lambda: calls.append(1))
    torch.manual_seed(0)
    torch.ones(1, requires_grad=True).sum().backward()
    assert torch.accelerator.current_accelerator(check_available=True).type == "sim"
    assert (torch.accelerator.device_count(), torch.sim.is_initialized(), calls) == (4, False, [])
    assert type(torch.ones(1, device="sim")) is torch.Tensor
    assert (torch.sim.is_initialized(), calls) == (True, [1])


def check_training():
    for device, optimizer_type, options in [
        ("sim", torch.optim.SGD, {"momentum": 0.9}),
        ("sim:1", torch.optim.Adam, {"foreach": True, "eps": 1e-3}),
        ("sim:3", torch.optim.AdamW, {"fused": True, "eps": 1e-3}),
    ]:
        expected = train_model("cpu", optimizer_type, **options)
        assert_close(train_model(device, optimizer_type, **options), expected, check_device=False)


def check_operators():
    for function in [
        lambda x: (x % 2, 2**x, 1 - x, x.long() & 1, x // 2, torch.where(x > 3, x, 0)),
        lambda x: (x[x > 3], x[torch.tensor([1])], x.nonzero(), x.unique(), x.T.sort().values),
        lambda x: (torch.cat([x, x[:0]]), x.view(torch.int16), x.half(), x.tolist()),
        lambda x: (torch.add(x, x, out=x.new_empty(0)), x.clone().resize_(9)[:6]),
        lambda x: (x * 1j).conj() @ (x.T + 1j),
        lambda x: torch.arange(5, device=x.device) * torch.tensor(2),
    ]:
        tensor = torch.arange(6.0).view(2, 3)
        assert_close(function(tensor.to("sim:1")), function(tensor), check_device=False)


def check_autocast():
    with torch.autocast("sim", torch.bfloat16):
        output = nn.Linear(2, 2, device="sim")(torch.ones(2, device="sim"))
        assert (output.dtype, output.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    output.sum().backward()


def check_current_device():
    with torch.accelerator.device_index(2):
        tensors = torch.ones(1).to("sim"), torch.tensor([1], device="sim"), torch.ones(1).sim()
        assert {tensor.device.index for tensor in tensors} == {2}
    assert torch.ones(1, device="sim").device.index == 0
    assert len({torch.sim.get_device_properties(index).uuid for index in range(4)}) == 4


def check_autograd_thread():
    tensor, calls = torch.ones(1, device="sim:1", requires_grad=True), []
    tensor.register_hook(
        lambda _: calls.append((threading.get_ident(), torch.sim.current_device()))
    )
    tensor.sum().backward()
    [(thread_id, index)] = calls
    assert (thread_id != threading.get_ident(), index) == (True, 1)
    tensor.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tensor.sum().backward()


def check_strictness():
    tensor = torch.ones(2, device="sim")
    for function, message in [
        (lambda: tensor + torch.ones(2), "same device"),
        (lambda: tensor + tensor.to("sim:1"), "same device"),
        (lambda: torch.tensor(1.0).add_(tensor[0]), "same device"),
        (lambda: tensor.to("sim:4"), "invalid device ordinal"),
        (lambda: torch.accelerator.set_device_index(4), "invalid device ordinal"),
        (tensor.numpy, "can't convert sim:0"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            function()
    assert tensor[1:].data_ptr() - 4 == tensor.data_ptr() > 2**48


def check_memory_accounting():
    torch.sim.set_memory_limit(1000, 2)
    view = torch.empty(200, device="sim:2")[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(51, device="sim:2")
    assert torch.accelerator.memory_allocated(2) == 800
    view.fill_(7).untyped_storage().resize_(8)
    assert (torch.accelerator.memory_reserved(2), view.item()) == (8, 7)
    del view
    assert (torch.sim.memory_allocated(2), torch.accelerator.max_memory_allocated(2)) == (0, 808)
    torch.accelerator.reset_peak_memory_stats(2)
    torch.accelerator.empty_cache()
    assert torch.accelerator.max_memory_allocated(2) == 0


def check_serialization():
    tensor, file = torch.arange(6.0, device="sim:1")[2:], io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    storage = tensor.untyped_storage().cpu().to(device=tensor.device)
    for result in [
        torch.load(file),
        pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy(tensor),
        torch.from_dlpack(tensor),
        torch.from_dlpack(torch.to_dlpack(tensor)),
        tensor.new_empty(0).set_(storage, 2, (4,)),
    ]:
        assert_close(result, tensor)


def check_generator():
    ones = torch.ones(64, device="sim")
    cpu_state, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first, second = (nn.functional.dropout(ones) + torch.randn_like(ones) for _ in range(2))
    torch.sim.set_rng_state(state)
    assert_close(nn.functional.dropout(ones) + torch.randn_like(ones), first)
    assert not first.equal(second)
    assert torch.get_rng_state().equal(cpu_state)


def check_streams():
    stream = torch.Stream(torch.device("sim:1"), priority=-1)
    stream.wait_stream(torch.accelerator.current_stream(1))
    with stream:
        assert torch.accelerator.current_stream() == stream
        tensor = torch.ones(2, pin_memory=True).to("sim", non_blocking=True)
        tensor.record_stream(stream)
    event = stream.record_event()
    torch.accelerator.current_stream().wait_event(event)
    for waitable in event, stream, torch.accelerator:
        waitable.synchronize()
    assert (tensor.device.index, torch.accelerator.current_device_index()) == (1, 0)
    assert tensor.to("cpu", non_blocking=True).pin_memory().tolist() == [1, 1]
    assert torch.ones(1).pin_memory().is_pinned()
    assert torch.empty(2, pin_memory=True)[1:].is_pinned()
    assert not torch.ones(1).is_pinned()
    assert len(list(torch.utils.data.DataLoader(range(2), pin_memory=True))) == 2


def check_interrupts():
    layer, tensor = nn.Linear(2, 2, device="sim"), torch.ones(2, device="sim")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for index in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + index * 1e-5)
            for _ in range(1000):
                layer(tensor).sum().backward()


def check_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            assert batch.device == torch.device("sim:1")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(devices=[1], max_steps=2, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 2)))
    assert type(pickle.loads(pickle.dumps(trainer.accelerator))).__name__ == "SimAccelerator"


if __name__ == "__main__":
    failure_count = 0
    for check in [value for name, value in globals().items() if name.startswith("check_")]:
        try:
            check()
        except Exception:
            traceback.print_exc()
            failure_count += 1
    sys.exit(failure_count)
