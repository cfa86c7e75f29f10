"""Media and artifacts in one process. The oracle is the run as another process would load it."""

import errno
import json
import os
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from support import read_comet_archive, run_script

import nbdist
from nbdist import Histogram, Image, Text
from nbdist.tracking import store
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.media import files


def load_ended_run(run):
    nbdist.end_run()
    flush_runs(timeout=30)
    return store.load_run(store.get_run_path(run.id))


def read_texts(run, name):
    return [(step, value.text) for step, value in run.get_media(name)]


def test_media_mix_with_numbers_and_are_captured_at_the_call():
    run, pixels, figure = nbdist.start_run(), np.full((2, 5), 7, np.uint8), Figure(figsize=(1, 1))
    image, histogram = Image(pixels), Histogram(pixels, bins=2)
    pixels[:] = 0
    nbdist.log({"a/../b": image}, loss=0.5, weights=histogram, fit=figure, step=4)
    histogram.counts[:] = 0
    figure.set_facecolor("red")
    nbdist.log({"a/../b": Text(""), "loss": Text("also a metric")})
    for copy in run, load_ended_run(run):
        [(first_step, first), (second_step, second)] = copy.get_media("a/../b")
        assert (first_step, second_step, second.text) == (4, 5, "")
        assert_array_equal(first, np.full((2, 5), 7))
        assert copy.read_media("weights", 0, -1).counts.tolist() == [0, 10]
        assert np.asarray(copy.read_media("fit", 0, 0)).min() == 255
        assert (copy.metrics, copy.latest("loss")) == (["loss"], {0: 0.5})
        assert read_texts(copy, "loss") == [(0, "also a metric")]
    with pytest.raises(KeyError, match="call get_media"):
        run.series("fit")
    with pytest.raises(KeyError, match="logged on rank 0, not on 1"):
        run.get_media("fit", rank=1)


def test_failed_log_names_the_wrapper_and_logs_nothing():
    run = nbdist.start_run()
    for value, wrapper in ("a", "nbdist.Text"), (np.ones((2, 2)), "nbdist.Image.*nbdist.Histogram"):
        with pytest.raises(TypeError, match=wrapper):
            nbdist.log(x=1, text=Text("a"), invalid=value)
    assert (run.metrics, run.media_names, run.files.directory.exists()) == ([], [], False)


def test_text_is_stored_without_secrets(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "q7zk01mmx93a")
    run = nbdist.start_run()
    nbdist.log(reply=Text("use q7zk01mmx93a\r\nor password=r4nd0mw0rd"))
    assert read_texts(load_ended_run(run), "reply") == [(0, "use <hidden>\r\nor password=<hidden>")]


def test_damaged_or_deleted_file_costs_only_its_value():
    run = nbdist.start_run()
    for value in Image([[1]]), Histogram([1]), Text("kept"):
        nbdist.log(x=value)
    next(run.files.directory.glob("media/*.png")).write_bytes(b"damaged")
    next(run.files.directory.glob("media/*.npy")).unlink()
    with pytest.warns(UserWarning, match="skips 2 values of 'x'"):
        assert read_texts(run, "x") == [(2, "kept")]
    with pytest.raises(nbdist.NbdistError, match="'x' of step 1"):
        run.read_media("x", 0, 1)


def test_artifacts_keep_each_content_privately():
    run = nbdist.start_run()
    for content in "first", "first", "second", "":
        Path("model.pt").write_text(content)
        nbdist.log_artifact("model.pt")
    Path("output/empty").mkdir(parents=True)
    Path("output/é b").write_bytes(data := os.urandom(5 << 20))
    Path("output/link").symlink_to("é b")
    nbdist.log_artifact("output/", name="results/all")
    nbdist.log_artifact(".", name="everything")
    nbdist.log(x=Text("a"))
    Path("output/é b").unlink()
    paths = load_ended_run(run).artifact_paths
    assert not (paths.pop("everything") / ".nbdist/runs").exists()
    directory = paths.pop("results/all")
    assert sorted(os.listdir(directory)) == ["empty", "link", "é b"]
    assert (directory / "link").read_bytes() == (directory / "é b").read_bytes() == data
    texts = {name: path.read_text() for name, path in paths.items()}
    assert texts == {"model.pt@v1": "first", "model.pt@v2": "second", "model.pt": ""}
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path(".nbdist").rglob("*")} == {
        0o600,
        0o700,
    }


def test_invalid_artifact_is_refused_before_any_copy():
    run = nbdist.start_run()
    Path("file").touch()
    for name in "../x", "/x", "a/../../x", "", "x" * 256:
        with pytest.raises(ValueError, match="name must be a relative path"):
            nbdist.log_artifact("file", name=name)
    os.truncate("file", 101 * 10**9)
    os.mkfifo("pipe")
    Path("loop").mkdir()
    Path("loop/link").symlink_to(".")
    for path, message in ("file", "100,000,000,000"), ("pipe", "neither"), ("loop", "contains it"):
        with pytest.raises(ValueError, match=message):
            nbdist.log_artifact(path)
    os.unlink("file")
    with pytest.raises(FileNotFoundError):
        nbdist.log_artifact("file")
    assert (run.artifact_paths, run.files.directory.exists()) == ({}, False)


@pytest.mark.parametrize("changes_store", [False, True])
def test_full_disk_keeps_a_bounded_backlog(monkeypatch, capsys, changes_store):
    def write_unless_full(writer, operation):
        if is_full and ".nbdist" in writer.directory.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        apply_operation(writer, operation)

    apply_operation, is_full = store.DirectoryWriter.apply_operation, False
    monkeypatch.setattr(store.DirectoryWriter, "apply_operation", write_unless_full)
    monkeypatch.setattr(files, "_MAX_UNSAVED_BYTES", 25_000)
    run = nbdist.start_run()
    for step in range(5):
        is_full = step > 0
        nbdist.log(x=Text(str(step) * 10_000), loss=step)
    Path("large").write_bytes(bytes(10_000))
    nbdist.log_artifact("large")
    flush_runs(timeout=30)
    assert run.read_media("x", 0, 2).text[0] == "2"
    assert store.load_run(store.get_run_path(run.id)).latest("loss") == {0: 4}
    is_full = changes_store
    monkeypatch.setenv("NBDIST_HOME", "other" if changes_store else "")
    stored_run = load_ended_run(run)
    with pytest.warns(UserWarning, match="skips 2 values"):
        assert [text[0] for _, text in read_texts(stored_run, "x")] == ["0", "1", "2"]
    with pytest.warns(UserWarning, match="large"):
        assert stored_run.artifact_paths == {}
    messages = "cannot save runs", "discards further media", "of the artifact 'large'"
    assert list(map(capsys.readouterr().err.count, messages)) == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("per_rank", [False, True])
def test_media_and_artifacts_reach_comet(per_rank):
    Path("output").mkdir()
    Path("output/a.csv").write_text("1,2")
    source = f"""
        import nbdist
        from matplotlib.figure import Figure
        nbdist.start_run(comet=dict(per_rank={per_rank}))
        if nbdist.rank() == 1:
            nbdist.log(image=nbdist.Image([[9]]), fit=Figure(), text=nbdist.Text("é"), step=3)
            nbdist.log(weights=nbdist.Histogram([-2, 1, 1]), empty=nbdist.Histogram([]), step=4)
            nbdist.log_artifact("output", step=5)
    """
    result = run_script(source, ranks=2)
    assert (result.returncode, result.stderr) == (0, "")
    key = nbdist.runs()[0].logger_keys[1]["comet"]
    uploads = {}
    with zipfile.ZipFile(f".cometml-runs/{key}.zip") as archive:
        for message in read_comet_archive(".", key)[1]:
            payload = message["payload"]
            if "rank" in (metadata := payload.get("metadata") or {}):
                params = payload["additional_params"]
                uploads[metadata["name"]] = params, archive.read(payload["file_path"])
    steps = {name: params["step"] for name, (params, _) in uploads.items()}
    assert steps == {"image": 3, "fit": 3, "text": 3, "weights": 4, "output": 5}
    assert uploads["image"][0]["figName"] == ("image" if per_rank else "image/rank1")
    assert uploads["output"][0]["fileName"] == ("" if per_rank else "rank1/") + "output/a.csv"
    contents = [uploads[name][1] for name in ("image", "text", "output")]
    assert contents == [Image([[9]]).png, "é".encode(), b"1,2"]
    assert [count for _, count in json.loads(uploads["weights"][1])["index_values"]] == [1, 2]
