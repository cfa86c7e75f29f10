"""Through the real SDK: offline archives are read back, and the service is a fake."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fake_comet import FakeCometServer
from support import get_failures, read_comet_archive, run_script, wait_until

import nbdist
from nbdist.comet import rate_limit
from nbdist.comet.switches import SWITCHES
from nbdist.tracking import store
from nbdist.tracking.redaction import redact

API_KEY = "s3cr3tApiKey0123456789abc"
LOG_CODE = "for i in range(3): nbdist.log(loss=i + nbdist.rank() / 2)"
EXPECTED_METRICS = {
    "loss/rank0": [(0, 0), (1, 1), (2, 2)],
    "loss/rank1": [(0, 0.5), (1, 1.5), (2, 2.5)],
}


@pytest.fixture
def service(monkeypatch):
    with FakeCometServer() as service:
        monkeypatch.setenv("COMET_URL_OVERRIDE", f"{service.url}clientlib/")
        monkeypatch.setenv("COMET_API_KEY", API_KEY)
        monkeypatch.setenv("COMET_TIMEOUT_CLEANING", "20")
        yield service


@pytest.fixture
def wait_for_output(capsys):
    """A function that waits until nbdist prints some text, and returns all output so far."""
    chunks = []

    def wait_for_text(text):
        wait_until(lambda: chunks.extend(capsys.readouterr()) or text in "".join(chunks), 45)
        return "".join(chunks)

    return wait_for_text


def test_shared_experiment_has_metrics_of_all_ranks(private_cluster, tmp_path, wait_for_output):
    private_cluster.execute(
        "keys = nbdist.start_run('tried', params={'lr': 0.25}, comet=True).logger_keys"
    )
    get_failures(private_cluster, f"{LOG_CODE}\n1 / 0")
    keys = store.load_run(store.get_run_path(nbdist.last_run().id)).logger_keys
    key = keys[0]["comet"]
    assert (
        private_cluster.pull("keys") == [keys, keys] == [{0: {"comet": key}, 1: {"comet": key}}] * 2
    )
    private_cluster.stop()

    assert wait_for_output(f"comet upload .cometml-runs/{key}.zip").count("comet upload") == 1
    assert [path.name for path in (tmp_path / ".cometml-runs").iterdir()] == [f"{key}.zip"]
    metrics, messages = read_comet_archive(tmp_path, key)
    assert metrics == EXPECTED_METRICS
    assert "'tried'" in str(messages)
    assert "'paramName': 'lr', 'paramValue': 0.25" in str(messages)


def test_deleted_working_directory_is_named(tmp_path, monkeypatch, wait_for_output):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path))
    (directory := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(directory)
    directory.rmdir()
    nbdist.start_run(comet=True)
    nbdist.log(loss=1)
    nbdist.end_run()
    wait_for_output("the working directory has been deleted")


@pytest.mark.slow
def test_per_rank_experiments_in_named_project(two_rank_cluster, tmp_path, wait_for_output):
    run = nbdist.start_run(comet={"per_rank": True, "project": "mine"})
    two_rank_cluster.execute(f"{LOG_CODE}\nkey = nbdist.comet.experiment().get_key()")
    keys = [run.logger_keys[rank]["comet"] for rank in range(2)]
    assert two_rank_cluster.pull("key") == keys != keys[::-1]
    nbdist.end_run()
    wait_for_output("comet upload")
    for rank, key in enumerate(keys):
        assert read_comet_archive(tmp_path, key)[0] == {
            "loss": EXPECTED_METRICS[f"loss/rank{rank}"]
        }
        with zipfile.ZipFile(f".cometml-runs/{key}.zip") as archive:
            assert json.loads(archive.read("experiment.json"))["project_name"] == "mine"


@pytest.mark.slow
def test_key_resumes_experiment_and_steps_in_new_process(tmp_path):
    source = """
        import nbdist
        earlier = nbdist.last_run()
        nbdist.start_run(comet={"key": earlier and earlier.logger_keys[0]["comet"]})
        nbdist.log(x=5 if earlier else 4)
    """
    for _ in range(2):
        run_script(source)
    [key] = {run.logger_keys[0]["comet"] for run in nbdist.runs()}
    assert read_comet_archive(tmp_path, key)[0] == {"x/rank0": [(0, 4), (1, 5)]}


USE_EXPERIMENT_CODE = """
import nbdist
nbdist.start_run(comet=True)
experiment = nbdist.comet.experiment()
experiment.log_other(f"from {nbdist.rank()}", "hello")
with experiment.validate():
    experiment.log_metrics({"accuracy": 0.5}, step=3)
experiment.log_metric(name="best", value=nbdist.rank(), step=4)
nbdist.end_run()
"""


@pytest.mark.parametrize("in_script", [False, True])
@pytest.mark.slow
def test_all_ranks_can_use_experiment_proxy(two_rank_cluster, tmp_path, in_script):
    run_script(USE_EXPERIMENT_CODE, ranks=2) if in_script else two_rank_cluster.execute(
        USE_EXPERIMENT_CODE
    )
    metrics, messages = read_comet_archive(tmp_path, nbdist.runs()[0].logger_keys[1]["comet"])
    assert metrics == {
        **{f"accuracy/rank{rank}": [(3, 0.5)] for rank in range(2)},
        **{f"best/rank{rank}": [(4, rank)] for rank in range(2)},
    }
    assert str(messages).count("'context': 'validate'") == 2
    assert "'from 1'" in str(messages)


@pytest.mark.slow
def test_pushed_experiment_relays_to_kernel(private_kernel, tmp_path):
    private_kernel.run_checked(
        "import comet_ml\nuser_experiment = comet_ml.start(online=False)\n"
        "held = {'logger': user_experiment}"
    )
    private_kernel.run_checked("""
        %%distributed --push held --pull back@1
        back = held["logger"]
        back.log_metric(f"x{nbdist.rank()}", 1, step=2)
        print(back.get_key())
    """)
    key = private_kernel.evaluate_expression("user_experiment.get_key()")
    assert (
        private_kernel.evaluate_expression(
            "back is user_experiment, nbdist.last_run().logger_keys[1]['comet']"
        )
        == f"True {key}"
    )
    private_kernel.run_checked("user_experiment.end()")
    assert read_comet_archive(tmp_path, key)[0] == {"x0": [(2, 1)], "x1": [(2, 1)]}
    assert "has ended" in private_kernel.run_checked("%%distributed\nback.log_text('late')").text


@pytest.mark.slow
def test_keys_of_rank_experiments_are_recorded_in_any_import_order(monkeypatch, capsys):
    for name in SWITCHES:
        monkeypatch.delenv(name)
    with nbdist.Cluster(2) as cluster:
        cluster.execute(f"import os; assert {SWITCHES!r}.items() <= os.environ.items()")
        get_failures(
            cluster,
            "import torch, comet_ml\nkeys = []\nfor _ in range(2):\n"
            "    config = comet_ml.ExperimentConfig(offline_directory=f'{nbdist.rank()}')\n"
            "    own = comet_ml.start(online=False, mode='create', experiment_config=config)\n"
            "    keys.append(own.get_key())\n"
            "1 / 0",
        )
        keys = cluster.pull("keys")
        assert [list(nbdist.last_run().logger_keys[rank].values()) for rank in range(2)] == keys
        cluster.execute("nbdist.log(x=1); own.end()")
    assert nbdist.last_run().logger_keys == {rank: {"comet": keys[rank][1]} for rank in range(2)}
    assert "import comet_ml before" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_no_network_access_without_api_key(tmp_path, monkeypatch):
    for name in SWITCHES:
        monkeypatch.delenv(name)
    Path("sitecustomize.py").write_text(
        "import sys\n"
        "open('watched', 'a').write('.')\n"
        "def refuse(event, args):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo', 'socket.sendto'):\n"
        "        open('contacted', 'a').write(repr(args))\n"
        "        raise OSError\n"
        "sys.addaudithook(refuse)\n"
    )
    source = "import nbdist; nbdist.start_run(comet=True); nbdist.log(x=1)"
    assert "comet upload" in run_script(source, PYTHONPATH=str(tmp_path)).stdout
    assert len(Path("watched").read_text()) >= 2
    assert not Path("contacted").exists()


def test_online_upload_redacts_api_key(two_rank_cluster, service, wait_for_output):
    run = nbdist.start_run(
        params={"comet_api_key": "other", "note": API_KEY}, comet={"project": "mine"}
    )
    two_rank_cluster.execute(f"token = {API_KEY!r}\n{LOG_CODE}")
    key = run.logger_keys[1]["comet"]
    wait_until(lambda: service.metrics == {key: EXPECTED_METRICS})  # while the run is open
    nbdist.end_run()
    assert API_KEY not in wait_for_output(f"Comet has the run at {service.url}p/{key}")
    assert service.projects == {key: "mine"}
    assert API_KEY.encode() not in store.get_run_path(run.id).read_bytes()
    assert run.params == {"comet_api_key": "<hidden>", "note": "<hidden>"}


@pytest.mark.slow
def test_api_key_set_on_ranks_is_used_but_not_stored(private_cluster, service, monkeypatch):
    monkeypatch.delenv("COMET_API_KEY")
    private_cluster.execute(
        "import os; token = 'onlyOnTheRanks0123456789z'; os.environ['COMET_API_KEY'] = token\n"
        f"nbdist.start_run(comet=True)\n{LOG_CODE}\nnbdist.end_run()"
    )
    wait_until(lambda: list(service.metrics.values()) == [EXPECTED_METRICS])
    assert b"onlyOnTheRanks" not in store.get_run_path(nbdist.last_run().id).read_bytes()


@pytest.mark.slow
def test_script_uploads_all_ranks_while_running(service):
    source = f"""
        import os, time, nbdist
        nbdist.start_run(comet=True)
        {LOG_CODE}
        nbdist.comet.experiment().log_text(f"text of rank {{nbdist.rank()}}")
        nbdist.comet.experiment().log_model("model", __file__)
        while not os.path.exists("seen"): time.sleep(0.02)
    """

    def count_uploads():
        contents = b"text of rank 0", b"text of rank 1", b"import os, time, nbdist"
        return [sum(content in body for body in service.request_bodies) for content in contents]

    with ThreadPoolExecutor() as pool:
        script = pool.submit(run_script, source, 2)
        try:
            wait_until(lambda: list(service.metrics.values()) == [EXPECTED_METRICS])
            wait_until(lambda: count_uploads() == [1, 1, 2])
        finally:
            Path("seen").touch()
        assert script.result().returncode == 0
    assert count_uploads() == [1, 1, 2]
    assert list(service.metrics.values()) == [EXPECTED_METRICS]


@pytest.mark.slow
def test_unresponsive_service_blocks_neither_training_nor_stop(
    private_cluster, service, wait_for_output
):
    service.error_statuses["logger/add/run"] = None
    private_cluster.execute(
        "nbdist.start_run(comet=True)\nfor i in range(50_000): nbdist.log(x=i % 99)"
    )
    private_cluster.stop()
    wait_for_output("still uploading")
    assert service.projects == {}
    service.unblocked.set()
    wait_for_output("Comet has the run")
    [metrics] = service.metrics.values()
    dropped_point_count = 100_000 - sum(map(len, metrics.values()))
    assert f" {dropped_point_count:,} points" in wait_for_output("")
    assert 88_000 < dropped_point_count < 99_000
    assert metrics["x/rank1"][-1] == (49_999, 49_999 % 99)


@pytest.mark.slow
def test_rejected_run_falls_back_to_archive(two_rank_cluster, service, tmp_path, wait_for_output):
    service.error_statuses["logger/add/run"] = 400
    run = nbdist.start_run(comet=True)
    two_rank_cluster.execute(LOG_CODE)
    nbdist.end_run()
    text = wait_for_output(f"comet upload .cometml-runs/{run.logger_keys[0]['comet']}")
    assert ("Comet failed" in text, API_KEY in text) == (True, False)
    assert read_comet_archive(tmp_path, run.logger_keys[0]["comet"])[0] == EXPECTED_METRICS


@pytest.mark.parametrize("status", [400, 429])
@pytest.mark.slow
def test_rejected_metrics_are_reported(service, wait_for_output, status, monkeypatch):
    service.error_statuses["experiment/metric"] = status
    monkeypatch.setenv("COMET_TIMEOUT_CLEANING", "1")
    nbdist.start_run(comet=True)
    nbdist.log(x=1)
    nbdist.end_run()
    assert API_KEY not in wait_for_output("Comet may not have all")


@pytest.mark.parametrize("series", [1, 40, 3000])
def test_rate_limiter_stays_within_service_limit(monkeypatch, series):
    clock = [0.0]
    monkeypatch.setattr(rate_limit, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    limiter, rows, sent_count = (
        rate_limit.RateLimiter(),
        np.random.default_rng(0).random((300, 3)),
        0,
    )
    for clock[0] in range(60):
        sent_count += sum(
            map(len, limiter.select_points({("x", rank): rows for rank in range(series)}).values())
        )
    assert 5000 < sent_count <= 12_000
    assert sent_count + limiter.dropped_point_count == 60 * 300 * series


@pytest.mark.parametrize(
    ("comet", "text"),
    [({"projekt": 1}, "no option 'projekt'"), ({"key": "short"}, "32 to 50"), ("mine", "a dict")],
)
def test_invalid_options_are_rejected(comet, text):
    with pytest.raises((TypeError, ValueError), match=text):
        nbdist.start_run(comet=comet)


@pytest.mark.parametrize(
    "line",
    [
        'comet_ml.login(api_key="SECRET")',
        "os.environ['COMET_API_KEY'] = 'SECRET'",
        'os.environ.setdefault("COMET_API_KEY", "SECRET")',
        "config = {'apiKey' : 'SECRET'}",
        'API_KEY: str = "SECRET"',
        'comet_ml.login("SECRET")',
        'Experiment(api_key=f"SECRET")',
        "%env COMET_API_KEY=SECRET",
        "%env COMET_API_KEY SECRET",
    ],
)
def test_api_keys_in_source_are_redacted(line):
    assert redact(f"x = 'kept'\n{line}") == f"x = 'kept'\n{line.replace('SECRET', '<hidden>')}"
