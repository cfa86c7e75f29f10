"""What a detached cluster reports after its client has left, or has been replaced."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import Kernel, run_script, wait_until

import nbdist
from nbdist.cli import main
from nbdist.daemon.lifecycle import refresh_entry

pytestmark = [pytest.mark.usefixtures("cluster_registry"), pytest.mark.one_host, pytest.mark.slow]

START_LINE = "%distributed start -n 1 --name train --detach"


def test_stop_command_shows_the_archive_of_an_open_run(tmp_path, capsys):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("nbdist.start_run(comet=True)")
        kernel.run_checked("%%distributed\nnbdist.log(x=1)")
    assert main(["stop", "train"]) == 0
    [archive_path] = tmp_path.glob(".cometml-runs/*.zip")
    assert capsys.readouterr().out.splitlines() == [
        "Stopped 'train'.",
        f"Comet saved the run offline. To upload it: comet upload {archive_path}",
    ]


def test_attach_shows_the_notices_pending_at_an_idle_timeout(capsys):
    Path("file").touch()
    result = run_script("""
        import os, nbdist
        os.environ["NBDIST_HOME"] = "file/home"
        cluster = nbdist.Cluster(1, name="train", detached=True, idle_timeout=0.001)
        cluster.execute_in_background(
            "import os, time\\n"
            "while not os.path.exists('continue'): time.sleep(0.01)\\n"
            "nbdist.log(x=1)"
        )
    """)
    assert result.returncode == 0, result.stderr
    Path("continue").touch()
    wait_until(lambda: refresh_entry("train").state == "ended", timeout=60)
    with pytest.raises(nbdist.ClusterError, match=r"with no client\.\n.*cannot save runs"):
        nbdist.attach_cluster("train")

    nbdist.Cluster(1, name="train", detached=True)
    assert "cannot save runs" in capsys.readouterr().err
    assert main(["stop", "train"]) == 0
    assert "cannot save runs" not in capsys.readouterr().out


def test_takeover_continues_the_open_run_and_a_batch_client_sees_the_outcome(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked(START_LINE)
        kernel.run_checked("nbdist.start_run('open'); nbdist.log(x=1)")
        kernel.run_checked("""
            %%distributed --background
            import os, time
            while not os.path.exists("continue"): time.sleep(0.01)
            nbdist.log(x=2)
        """)
        result = run_script("import nbdist; nbdist.attach_cluster(); print(nbdist.last_run().name)")
        assert result.stdout.splitlines()[-1] == "open", result.stderr
        Path("continue").touch()
        wait_until(lambda: nbdist.list_clusters()[0].state == "idle")
        sources = "%load_ext nbdist", START_LINE, "nbdist.log(x=3); nbdist.end_run()"
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        NotebookClient(notebook, timeout=50).execute()
        assert "The background cell finished." in str(notebook.cells[1].outputs)
        assert "Running in the background." not in str(notebook.cells[1].outputs)
        stored = kernel.evaluate_expression("nbdist.runs()[-1].series('x')[1]")
        assert stored.endswith("[1. 2. 3.]")
