"""A run's offline archive has what was logged, as it was when it was logged."""

import io
import signal
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import read_comet_archive, wait_until

import nbdist

pytestmark = [pytest.mark.one_host, pytest.mark.slow]

LOG_CODE = """
import pathlib, torch
from comet_ml.integration.pytorch import log_model
experiment, rank = nbdist.comet.experiment(), nbdist.rank()
path = pathlib.Path(f"state{rank}.txt")
for epoch in range(2):
    experiment.set_epoch(epoch)
    nbdist.log(loss=1, step=10 * rank + epoch)
    experiment.log_metric("accuracy", 0.5)
    path.write_text(f"content {rank} {epoch}")
    experiment.log_asset(path)
path.unlink()
experiment.set_step(100 + rank)
for letter in "ab":
    experiment.log_metric("m" * 120 + letter, rank)
    nbdist.log({"n" * 120 + letter: rank}, step=100 + rank)
assert (experiment.get_metric("accuracy"), experiment.get_parameter("lr")) == (0.5, 0.25)
if rank == 1:
    log_model(experiment, {"weight": torch.tensor([0.375])}, "linear")
"""


def list_payloads(messages, field):
    return [message["payload"] for message in messages if message["payload"].get(field)]


def test_archive_has_state_at_time_of_each_call(two_rank_cluster, tmp_path):
    import torch

    run = nbdist.start_run("draft", params={"lr": 0.25}, comet=True)
    two_rank_cluster.execute(LOG_CODE)
    run.name, run.params["lr"], run.params["best_epoch"] = "final", 0.5, 17
    nbdist.end_run()
    path = Path(f".cometml-runs/{run.logger_keys[0]['comet']}.zip")
    wait_until(lambda: zipfile.is_zipfile(path) and zipfile.ZipFile(path).namelist(), 45)
    metrics, messages = read_comet_archive(tmp_path, path.stem)
    assert path.stat().st_mode & 0o077 == 0

    for rank in range(2):
        assert metrics[f"accuracy/rank{rank}"] == [(10 * rank, 0.5), (10 * rank + 1, 0.5)]
        long_names = [name for name in metrics if len(name) > 80 and name.endswith(f"/rank{rank}")]
        assert [metrics[name] for name in long_names] == [[(100 + rank, rank)]] * 4
        assert [
            (payload["local_timestamp"], payload["metric"]["epoch"])
            for payload in list_payloads(messages, "metric")
            if payload["metric"]["metricName"] == f"loss/rank{rank}"
        ] == [(int(time * 1000), i) for i, time in enumerate(run.points["loss", rank][1::3])]
    params = [payload["param"] for payload in list_payloads(messages, "param")]
    params = {param["paramName"]: param["paramValue"] for param in params}
    assert (params["lr"], params["best_epoch"]) == (0.5, 17)
    others = list_payloads(messages, "key")
    assert [other["value"] for other in others if other["key"] == "Name"] == ["draft", "final"]
    with zipfile.ZipFile(path) as archive:
        uploads = {
            archive.read(payload["file_path"]): payload["additional_params"]["step"]
            for payload in list_payloads(messages, "file_path")
        }
    assert {data.decode(): step for data, step in uploads.items() if data[:7] == b"content"} == {
        f"content {rank} {epoch}": 10 * rank + epoch for rank in range(2) for epoch in range(2)
    }
    [checkpoint] = [data for data in uploads if b"/data.pkl" in data]
    assert torch.load(io.BytesIO(checkpoint))["weight"].tolist() == [0.375]


def test_archive_is_whole_after_sigterm_to_all_descendants(private_kernel, tmp_path):
    key = private_kernel.run_checked("""
        import nbdist
        print(nbdist.start_run(comet=True).logger_keys[0]["comet"])
        for i in range(3): nbdist.log(x=i)
    """).text.split()[0]
    processes = [*private_kernel.process.children(recursive=True), private_kernel.process]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)

    def has_exited(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_exited, processes)), 45)
    assert read_comet_archive(tmp_path, key)[0] == {"x/rank0": [(0, 0), (1, 1), (2, 2)]}


def test_archive_is_not_written_in_place(tmp_path):
    run = nbdist.start_run(comet=True)
    nbdist.log(x=1)
    path = Path(f".cometml-runs/{run.logger_keys[0]['comet']}.zip")
    wait_until(lambda: zipfile.is_zipfile(path), 45)  # the SDK starts with an empty archive
    with path.open("rb") as initial_file:
        nbdist.end_run()
        wait_until(lambda: zipfile.ZipFile(path).namelist(), 45)
        assert not zipfile.ZipFile(initial_file).namelist()
    assert read_comet_archive(tmp_path, path.stem)[0] == {"x/rank0": [(0, 1)]}
