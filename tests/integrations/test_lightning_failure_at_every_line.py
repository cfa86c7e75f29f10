"""After one rank fails at any line of a Lightning module, another `fit` trains one model."""

import sys

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from support import get_failures

import nbdist
import nbdist.lightning


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, _):
        return (self.layer(batch) - 1).square().mean()

    def on_before_backward(self, _):
        return None

    def on_before_optimizer_step(self, _):
        return None

    def lr_scheduler_step(self, scheduler, _):
        scheduler.step()

    def on_train_batch_end(self, *_):
        return None

    def on_train_epoch_end(self):
        return None


def create_trainer():
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_factor=1.01, growth_interval=1)
    return lightning.Trainer(
        strategy="nbdist",
        accelerator="cpu",
        plugins=MixedPrecision("16-mixed", "cpu", scaler),
        max_epochs=2,
        barebones=True,
    )


def fit_until_line(trainer, model, line_index, failing_rank):
    """Raises before the `line_index`-th line that the methods of `model` execute."""
    remaining_count = line_index

    def trace(frame, event, _):
        nonlocal remaining_count
        if not frame.f_code.co_qualname.startswith("Model."):
            return None
        remaining_count -= event == "line"
        if remaining_count < 0:
            raise ZeroDivisionError
        return trace

    loader = torch.utils.data.DataLoader(torch.linspace(-1, 1, 8).view(4, 2))
    sys.settrace(trace if nbdist.rank() == failing_rank else None)
    try:
        trainer.fit(model, loader)
    finally:
        sys.settrace(None)
    return {
        "weights": model.layer.weight.tolist(),
        "step": trainer.global_step,
        "scheduler": trainer.lr_scheduler_configs[0].scheduler.state_dict(),
        "scaler": trainer.precision_plugin.state_dict(),
    }


@pytest.mark.slow
@pytest.mark.parametrize("failing_rank", [0, 1])
def test_fit_trains_one_model_after_failure(lightning_cluster, failing_rank):
    cluster = lightning_cluster
    cluster.push(Model=Model, create_trainer=create_trainer, fit_until_line=fit_until_line)
    cluster.execute("import nbdist.lightning")
    for line_index in range(14):  # the setup and the first epoch
        cluster.execute("trainer, module = create_trainer(), Model()")
        code = f"fit_until_line(trainer, module, {line_index}, {failing_rank})"
        assert get_failures(cluster, code)[failing_rank].name == "ZeroDivisionError"
        cluster.execute("state = fit_until_line(trainer, module, 0, None)")
        first, second = cluster.pull("state")
        assert first == second
        assert first["step"] >= 3
        assert first["scheduler"]["last_epoch"] == first["step"]


def test_caught_failure_leaves_no_pending_unscale(lightning_cluster):
    class OverflowingModel(Model):
        fails = True

        def training_step(self, batch, _):
            return super().training_step(batch, _) * (torch.inf if self.fails else 1)

        def on_before_optimizer_step(self, _):
            assert not self.fails

    def fit_twice():
        trainer, model = create_trainer(), OverflowingModel()
        with pytest.raises(AssertionError):
            fit_until_line(trainer, model, 0, None)
        model.fails = False
        return fit_until_line(trainer, model, 0, None)

    for state in lightning_cluster.run(fit_twice):
        assert state["scaler"]["scale"] == pytest.approx(4 * 1.01**4)
