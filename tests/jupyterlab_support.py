"""JupyterLab in Chromium: one server and browser for each module, and a page for each test.

A module sets `pytestmark = BROWSER_MARKS`. `conftest.py` defines the fixture `open_notebook`.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import sync_playwright
from support import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
BROWSER_MARKS = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]


@contextmanager
def launch_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )


class JupyterLab:
    """A server for the notebooks under `root_directory`. Use it as a context manager."""

    def __init__(self, root_directory, state_directory):
        self._root_directory, self._state_directory = root_directory, state_directory
        self._token = secrets.token_hex()

    def __enter__(self):
        directory_variables = dict.fromkeys(
            ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR"],
            str(self._state_directory),
        )
        command = [
            *[sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"],
            # These three would contact outside addresses.
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            "--LabApp.expose_app_in_browser=True",
        ]
        environment = os.environ | directory_variables | {"JUPYTER_TOKEN": self._token}
        self._server = subprocess.Popen(command, env=environment, cwd=self._root_directory)
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.wait()

    @contextmanager
    def open_page(self, browser):
        """Yields a function that opens a notebook by its path. Its kernels end with the block."""
        [server_info_file] = wait_until(
            lambda: [
                path
                for path in self._state_directory.glob("jpserver-*.json")
                if path.stat().st_size
            ]
        )
        url, query = json.loads(server_info_file.read_text())["url"], f"token={self._token}"
        with browser.new_context(viewport={"width": 1280, "height": 1200}) as context:
            page = context.new_page()

            def open_notebook(name):
                path = Path(name).resolve().relative_to(self._root_directory.resolve())
                page.goto(f"{url}lab/tree/{path}?reset&{query}")
                page.get_by_text("| Idle").wait_for(timeout=60_000)
                return page

            try:
                yield open_notebook
            finally:
                page.close()
                for session in context.request.get(f"{url}api/sessions?{query}").json():
                    context.request.delete(f"{url}api/sessions/{session['id']}?{query}")


def write_notebook(path, cells):
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)


def wait_for_new_steps(panel):
    steps = set()
    wait_until(lambda: steps.add(panel.get_attribute("data-last-step")) or len(steps) > 3)


def run_all_cells(open_notebook, *cells):
    """Writes `cells` to live.ipynb, after one that loads nbdist, and runs them."""
    sources = "%load_ext nbdist", *cells
    write_notebook("live.ipynb", list(map(nbformat.v4.new_code_cell, sources)))
    page = open_notebook("live.ipynb")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_text("Run All Cells", exact=True).click()
    return page
