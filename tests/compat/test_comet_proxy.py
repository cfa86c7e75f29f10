"""The proxy against the same calls on a real offline experiment, in one process with the SDK."""

import json

import pytest
from support import run_script

SOURCE = """
import io, json, pickle, subprocess, sys, zipfile
from pathlib import Path
import numpy as np
from matplotlib.figure import Figure
import nbdist
import comet_ml
from nbdist.comet import proxy as proxies
from nbdist.compat.comet_messages import detach_artifact
from nbdist.compat.comet_recorder import get_experiment_state
from nbdist.comet.user_experiments import reduce_experiment

VOLATILE_FIELDS = {"local_timestamp", "message_id", "assetId", "imageId", "asset_id"}

def start_experiment(**options):
    return comet_ml.OfflineExperiment(display_summary_level=0, **options)

def read_messages(experiment):
    experiment.end()
    with zipfile.ZipFile(f".cometml-runs/{experiment.id}.zip") as archive:
        def normalize_fields(fields):
            for name in fields.keys() & {"file_path", "thumbnail_path"}:
                fields[name] = archive.read(fields[name]).decode("latin-1")
            return {name: fields[name] for name in fields.keys() - VOLATILE_FIELDS}
        lines = archive.read("messages.json").splitlines()
        messages = [json.loads(line, object_hook=normalize_fields) for line in lines]
    metrics = [message["payload"].get("metric", {}).get("metricName") for message in messages]
    return [message for message, name in zip(messages, metrics) if name != "process duration"]

def make_calls(experiment):
    Path("directory").mkdir(exist_ok=True)
    path, values, image = Path("directory/state.py"), [1, 2], np.eye(4)
    for step in 3, 4:
        path.write_text(f"content = {step}")
        experiment.set_step(step)
        experiment.log_asset(str(path), metadata={"values": values})
        with path.open("rb") as file:
            experiment.log_asset(file, "open file")
        experiment.log_asset_folder("directory", log_file_name=True)
        experiment.log_model("model", "directory")
        experiment.log_code(file_name=str(path))
        experiment.log_table(str(path))
        experiment.log_video(io.BytesIO(b"frames"), "video.mp4", format="mp4")
        path.unlink()
        with experiment.validate() as inner:
            inner.log_metrics({"a": {"b": 1}}, prefix="p", epoch=step)
            experiment.log_parameter("values", list(values))
            assert experiment.log_image(image, "image")["imageId"]
        experiment.log_curve("curve", values, values)
        experiment.log_histogram_3d(values)
        experiment.log_audio(np.array(values, float), 8000, file_name="audio.wav")
        experiment.log_confusion_matrix(matrix=[values[:2], values[:2]])
        experiment.log_text("text")
        experiment.log_remote_asset("s3://bucket/key")
        experiment.log_parameter("constant", 1)
        experiment.log_metric("x", 2)
        values.append(step)
        image[0, 1] = 1
    experiment.log_code()
    experiment.log_figure("figure", Figure((1, 1)).subplots().figure, format="png")
    experiment.log_points_3d("scene", [[1, 2, 3]])
    experiment.log_html("<p>")
    experiment.set_name("name")
    experiment.add_tag("tag")
    try:
        experiment.log_image(None)
    except TypeError as error:
        experiment.log_other("error", str(error))

def record_calls(uses_proxy):
    experiment = start_experiment(log_code=False, parse_args=False, auto_output_logging=False)
    target = experiment
    if uses_proxy:
        reduce_experiment(experiment)
        target = proxies.PushedExperimentProxy(experiment.id)
        assert comet_ml.get_running_experiment() is experiment and experiment.alive
    experiment.set_epoch(1)  # after the push
    target.log_metric("first", 1)
    make_calls(target)
    state = {name: repr(value) for name, value in get_experiment_state(experiment).items()}
    return state | {"messages": read_messages(experiment)}

def list_uploads(messages):
    return sorted({message["payload"].get("upload_type", message["type"]) for message in messages})

def collect_automatic_data():
    for arguments in [
        "init -q",
        "add script.py",
        "-c user.name=test -c user.email=test@example.invalid commit -q -m initial",
        "remote add origin https://oauth2:fake-secret-01@git.invalid/project.git",
    ]:
        subprocess.run(["git", *arguments.split()], check=True)
    with open("script.py", "a") as file:
        file.write("password = 'fake-secret-02'")
    sys.argv += "--password", "fake-secret-03"
    experiment = start_experiment(auto_output_logging="simple")
    print("password='fake-secret-04'")
    experiment.log_parameters({"database": {"password": "fake-secret-05"}})
    experiment.log_other("api_key", "fake-secret-06")
    experiment.log_text("text", metadata={"api_key": "fake-secret-08"})
    cell = {"cell_type": "code", "source": ['password = "fake-secret-07"']}
    Path("notebook.ipynb").write_text(json.dumps({"cells": [cell]}))
    experiment.log_notebook("notebook.ipynb")
    assert "fake-secret-07" in Path("notebook.ipynb").read_text()
    summary = repr(experiment._summary.generate_summary(1))
    messages = read_messages(experiment)
    for payload in (message["payload"] for message in messages):
        if payload.get("upload_type") == "git-patch":
            patch = zipfile.ZipFile(io.BytesIO(payload["file_path"].encode("latin-1")))
            payload["file_path"] = patch.read("git_diff.patch").decode()
        if payload.get("upload_type") in ("git-patch", "source_code"):
            payload["file_path"] = payload["file_path"].splitlines()[-3:]  # not this text
    return {"kinds": list_uploads(messages), "text": f"{messages}{summary}"}

def read_detached_artifact():
    artifact, path = comet_ml.Artifact("name", "dataset"), Path("asset.txt")
    path.write_text("file")
    artifact.add(str(path))
    artifact.add(io.BytesIO(b"memory"), "memory.txt")
    pickled_artifact = pickle.dumps(detach_artifact(artifact))
    path.unlink()
    assets = pickle.loads(pickled_artifact).assets
    return [Path(asset.local_path_or_data).read_text() for asset in assets]

results = [record_calls(False), record_calls(True), collect_automatic_data()]
results.append(read_detached_artifact())
Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory := tmp_path_factory.mktemp("comet"))
        result = run_script(SOURCE)
    assert result.returncode == 0, result.stderr
    return json.loads((directory / "results.json").read_text())


def test_proxy_calls_equal_calls_on_real_experiment(results):
    expected, actual = results[:2]
    assert len(expected["messages"]) > 40
    assert actual.pop("messages") == expected.pop("messages")
    assert actual == expected


def test_artifact_carries_content_of_its_assets(results):
    assert results[3] == ["file", "memory"]


def test_data_collected_by_sdk_is_redacted(results):
    kinds = {"git_metadata", "git-patch", "source_code", "notebook", "standard_output"}
    assert kinds <= set(results[2]["kinds"])
    assert "git.invalid/project.git" in results[2]["text"]
    assert "fake-secret" not in results[2]["text"]
