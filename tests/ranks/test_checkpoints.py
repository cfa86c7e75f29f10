"""`torch.save` on the ranks, and transfers of models that torch itself cannot pickle."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

import nbdist


@pytest.fixture
def execute(two_rank_cluster, tmp_path):
    two_rank_cluster.push(path=tmp_path / "model.pt")
    return lambda code: two_rank_cluster.execute("import torch\n" + textwrap.dedent(code))


def test_class_of_cell_loads_in_kernel_without_large_globals(execute, tmp_path):
    execute("""
        gain, samples = {"value": 3}, torch.zeros(1 << 20)
        class SavedNet(torch.nn.Linear):
            def forward(self, x): return torch.ones(1) * gain["value"]
            def get_samples(self): return samples
        torch.save([SavedNet(1, 1), SavedNet(1, 1)], path)
    """)
    first, second = torch.load(tmp_path / "model.pt", "cpu", weights_only=False)
    assert first(None).item() == 3
    assert type(first) is type(second)
    assert (tmp_path / "model.pt").stat().st_size < 100_000


def test_checkpoint_holds_no_text_of_globals_or_cell(execute, tmp_path):
    execute("""
        token, headers = "private-1", {"authorization": "private-2"}
        unused = "private-3"
        class UploadingNet:
            def upload(self): return token, headers
        torch.save(UploadingNet(), path)
    """)
    assert b"private-" not in (tmp_path / "model.pt").read_bytes()
    assert (
        type(torch.load(tmp_path / "model.pt", "cpu", weights_only=False)).__name__
        == "UploadingNet"
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_pushed_class_is_saved_by_name(two_rank_cluster, execute, tmp_path, monkeypatch, is_zip):
    cls = type("SavedConfig", (), {"__module__": "__main__"})
    two_rank_cluster.push(config=cls())
    execute(f"""
        SavedConfig = "unrelated"
        torch.save(config, path, _use_new_zipfile_serialization={is_zip})
        assert SavedConfig == "unrelated"
    """)
    monkeypatch.setattr("__main__.SavedConfig", cls, raising=False)
    with torch.serialization.safe_globals([cls]):
        assert type(torch.load(tmp_path / "model.pt", weights_only=is_zip)) is cls


@pytest.mark.slow
def test_file_loads_without_nbdist(execute):
    execute("class PlainConfig: pass\ntorch.save(PlainConfig(), path)")
    code = (
        "import sys, torch\nclass PlainConfig: pass\n"
        "assert type(torch.load('model.pt', weights_only=False)) is PlainConfig\n"
        "assert 'nbdist' not in sys.modules"
    )
    subprocess.check_call([sys.executable, "-c", code])


def test_wrapped_optimizer_and_scheduler_load_in_kernel(execute, tmp_path):
    execute("""
        model = torch.nn.Linear(2, 1)
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model(torch.ones(2)).backward(); optimizer.step(); scheduler.step()
        torch.save([model, optimizer, scheduler], path)
    """)
    model, optimizer, scheduler = torch.load(tmp_path / "model.pt", "cpu", weights_only=False)
    assert optimizer.state[model.weight]["step"] == 1
    assert scheduler.optimizer is optimizer


@pytest.mark.parametrize(
    "statement", ["torch.save(value, path)", "with open(path, 'wb') as f: torch.save(value, f)"]
)
def test_concurrent_saves_leave_one_whole_file(execute, tmp_path, statement):
    execute(f"""
        rank = nbdist.rank()
        value = torch.full([500_000], float(rank)), [0.5] * 99 * rank
        for _ in range(15):
            nbdist.barrier()
            {statement}
            nbdist.barrier()
            weight, losses = torch.load(path)
            assert weight.unique().tolist() == [len(losses) // 99]
    """)
    assert [path.name for path in tmp_path.glob("*")] == ["model.pt"]


def test_failed_save_keeps_previous_file(execute, tmp_path):
    torch.save(1, tmp_path / "model.pt")
    with pytest.raises(nbdist.CellError, match="cannot pickle"):
        execute("torch.save((x for x in []), path)")
    assert torch.load(tmp_path / "model.pt") == 1
    assert not list(tmp_path.glob(".nbdist-*"))


def test_parametrized_model_moves(two_rank_cluster):
    model = torch.nn.Sequential(
        parametrizations.weight_norm(torch.nn.Linear(3, 3)),
        parametrizations.orthogonal(torch.nn.Linear(3, 3)),
        parametrizations.spectral_norm(torch.nn.Linear(3, 3)),
        parametrizations.weight_norm(torch.nn.RNN(3, 2), "weight_hh_l0"),
    ).eval()
    two_rank_cluster.push(model=model)
    pulled, x = two_rank_cluster.pull("model")[1], torch.rand(1, 3)
    torch.testing.assert_close(pulled(x), model(x))
    pulled.load_state_dict(model.state_dict())
    parametrize.remove_parametrizations(pulled[0], "weight")
    assert type(pulled[0]) is torch.nn.Linear
    assert parametrize.is_parametrized(model[0])


@pytest.mark.slow
def test_compiled_objects_move_with_their_options(two_rank_cluster):
    class Net(torch.nn.Linear):
        @torch.compile(backend="eager")
        def forward(self, x):
            return super().forward(x) + torch.compiler.is_compiling()

    def break_graph(x):
        torch._dynamo.graph_break()
        return x + 1

    reassigned = torch.nn.Linear(3, 2)
    reassigned.forward = torch.compile(reassigned.forward, backend="eager")
    models = [Net(3, 2), reassigned, torch.compile(torch.nn.Linear(3, 2), backend="eager")]
    strict = torch.compile(break_graph, backend="eager", fullgraph=True)
    x = torch.ones(3)
    expected = [model(x) for model in models]
    two_rank_cluster.push(models=models, strict=strict, default=torch.compile(Net(3, 2)))
    torch.testing.assert_close([m(x) for m in two_rank_cluster.pull("models")[0]], expected)
    assert two_rank_cluster.pull("default")[0].get_compiler_config()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        two_rank_cluster.pull("strict")[0](x)
