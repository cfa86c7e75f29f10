"""The flame graphs of `--profile`, in JupyterLab in Chromium."""

from pathlib import Path

import nbformat
from jupyterlab_support import BROWSER_MARKS, run_all_cells
from playwright.sync_api import expect
from support import wait_until

pytestmark = BROWSER_MARKS

PROFILED_CELL = """%%distributed --profile
import time
def prepare_batch():
    time.sleep(0.5 * nbdist.rank()) or "<b>$x$</b>"
prepare_batch()
nbdist.barrier()"""


def assert_graphs_are_drawn(page):
    first_graph, second_graph = (page.locator(".nbdist-profile details").nth(n) for n in (0, 1))
    barrier_box = first_graph.get_by_text("barrier", exact=True)
    expect(barrier_box).to_be_visible(timeout=60_000)
    expect(barrier_box).to_have_css("background-color", "rgb(255, 184, 112)")
    caller = second_graph.get_by_text("prepare_batch()", exact=True)
    callee = second_graph.get_by_text('or "<b>$x$</b>"')
    assert "Cell In[3], line 4" in callee.get_attribute("title")
    caller_bounds, callee_bounds = caller.bounding_box(), callee.bounding_box()
    assert callee_bounds["y"] - caller_bounds["y"] == caller_bounds["height"] + 1


def test_flame_graphs_survive_in_an_untrusted_notebook(open_notebook):
    page = run_all_cells(open_notebook, "%distributed start -n 2", PROFILED_CELL)
    assert_graphs_are_drawn(page)
    page.keyboard.press("ControlOrMeta+s")
    wait_until(lambda: "nbdist-profile" in Path("live.ipynb").read_text())
    notebook = nbformat.read("live.ipynb", as_version=4)
    notebook.cells[0].source += "  # which invalidates the signature"
    nbformat.write(notebook, "untrusted.ipynb")
    assert_graphs_are_drawn(open_notebook("untrusted.ipynb"))
