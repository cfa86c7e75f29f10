"""A notebook in JupyterLab in Chromium, which records when its charts are drawn."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import nbformat

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from jupyterlab_support import JupyterLab, write_notebook
from jupyterlab_support import launch_browser as launch_browser
from support import wait_until

TIMEOUT_MILLISECONDS = 120_000
VIEWPORT = {"width": 1280, "height": 1200}
# A canvas reaches the screen with the next frame.
RECORD_DRAWS = """window.draws = [];
document.addEventListener("nbdist-draw", ({target}) => {
    const {title, lastStep, lineCount} = target.dataset;
    if (title === "loss" && lastStep) requestAnimationFrame(() =>
        window.draws.push([Date.now() / 1000, Number(lastStep), Number(lineCount)]));
})"""
_RUN_CELL = """async source => {
    const {model} = jupyterapp.shell.currentWidget.content.activeCell;
    model.sharedModel.setSource(source);
    window.draws = [];
    const startTime = Date.now() / 1000;
    await jupyterapp.commands.execute("notebook:run-cell");
    return [startTime, model.outputs.toJSON()];
}"""


class Draw(NamedTuple):
    """One drawing of the panel "loss"."""

    timestamp: float
    last_step: float
    line_count: int


class Notebook:
    """Runs code in the only cell of the notebook on `page`."""

    def __init__(self, page: Any) -> None:
        self.page = page
        self.start_time = 0.0
        """When the latest cell was run."""
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.evaluate(RECORD_DRAWS)

    def run_cell(self, source: str) -> str:
        """Returns the text that the cell printed."""
        self.start_time, outputs = self.page.evaluate(_RUN_CELL, source)
        if errors := [output for output in outputs if output["output_type"] == "error"]:
            raise RuntimeError("\n".join(errors[0]["traceback"]))
        return "".join("".join(output.get("text", "")) for output in outputs)


def wait_for_draws(page: Any, last_step: float = 0, line_count: int = 1) -> list[Draw]:
    """Returns the latest cell's draws, up to the first with `last_step` and `line_count`."""
    index = f"window.draws?.findIndex(draw => draw[1] >= {last_step} && draw[2] >= {line_count})"
    count = wait_until(lambda: page.evaluate(f"{index} + 1 || 0"), TIMEOUT_MILLISECONDS / 1000)
    return [Draw(*draw) for draw in page.evaluate("draws")[:count]]


@contextmanager
def start_notebook(browser: Any) -> Iterator[Notebook]:
    """Starts a server, a page with an empty cache, and a kernel."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_notebook("charts.ipynb", [nbformat.v4.new_code_cell()])
        with (
            JupyterLab(Path(directory), Path(directory, ".jupyter")) as server,
            server.open_page(browser) as open_notebook,
        ):
            yield Notebook(open_notebook("charts.ipynb"))
