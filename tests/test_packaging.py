"""Installs nbdist from a wheel, an sdist and git, and runs the quickstart outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("not config.getoption('--packaging')", reason="slow; pass --packaging"),
    pytest.mark.timeout(900),
]


def run_command(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def create_path_without_node(directory):
    """Returns a PATH on which `node` and `npm` fail."""
    for name in "node", "npm":
        (directory / name).symlink_to(shutil.which("false"))
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    """Contains a git copy of the working tree, its distributions, and a new virtual environment."""
    build_directory = tmp_path_factory.mktemp("packaging")
    for name in run_command("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (build_directory / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, build_directory / "repo" / name)
    git = [
        "git",
        "-C",
        build_directory / "repo",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        run_command(*git, *arguments)
    run_command(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        build_directory / "dist",
        build_directory / "repo",
    )
    run_command(sys.executable, "-m", "venv", build_directory / "venv")
    yield build_directory
    shutil.rmtree(build_directory)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package_runs_quickstart(build_directory, tmp_path, source):
    url = {
        "wheel": next(build_directory.glob("dist/*.whl")).as_uri(),
        "sdist": next(build_directory.glob("dist/*.tar.gz")).as_uri(),
        "git": f"git+{(build_directory / 'repo').as_uri()}",
    }[source]
    python = build_directory / "venv/bin/python"
    run_command(python, "-m", "pip", "uninstall", "-qy", "nbdist")
    install = [python, "-m", "pip", "install", "-qc", ROOT / "constraints.txt"]
    path = os.environ["PATH"] if source == "git" else create_path_without_node(tmp_path)
    run_command(*install, f"nbdist[all] @ {url}", env=os.environ | {"PATH": path})
    [charts_directory] = build_directory.glob("venv/lib/*/site-packages/nbdist/display/charts")
    entries = (ROOT / "nbdist/display/charts/frontend/src/entries").iterdir()
    bundles = list((charts_directory / "static").iterdir())
    assert {bundle.stem for bundle in bundles} == {entry.stem for entry in entries}
    assert all("Leon Sorokin" in bundle.read_text() for bundle in bundles)  # uPlot's licence
    assert not (charts_directory / "frontend").exists()
    assert run_command(python, "-c", "import nbdist; print(nbdist.__file__)").startswith(
        str(build_directory / "venv")
    )
    for name in ("scripts/demo.py", "notebooks/01_quickstart.ipynb"):
        shutil.copy(ROOT / name, tmp_path)
    environment = os.environ | {"PATH": os.defpath}
    output = run_command(python, "demo.py", "01_quickstart.ipynb", "page.html", env=environment)
    assert "Held-out accuracy: 9" in output
