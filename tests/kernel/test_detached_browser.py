"""A detached cluster through a kernel's restart, in JupyterLab in Chromium."""

from pathlib import Path

from jupyterlab_support import BROWSER_MARKS, run_all_cells, wait_for_new_steps
from playwright.sync_api import expect

pytestmark = BROWSER_MARKS

LOGGING_CELL = """%%distributed
import math, os, time
step = 0
while not nbdist.allreduce(os.path.exists("stop")):
    nbdist.log(loss=math.exp(-step / 200) + nbdist.rank() / 10)
    if step % 40 == 0:
        print("step", step)
    step += 1
    time.sleep(0.05)
print("finished", "training")"""


def test_restart_and_run_all_catches_up_on_the_running_cell(open_notebook):
    start_line = "%distributed start -n 2 --name train --detach"
    page = run_all_cells(open_notebook, start_line, LOGGING_CELL)
    page.locator(".nbdist-panel").first.wait_for(timeout=60_000)
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.get_by_text("Restart Kernel and Run All Cells").click()
    page.get_by_role("button", name="Confirm Kernel Restart").click()

    start_cell = page.locator(".jp-CodeCell").nth(1)
    expect(start_cell).to_contain_text("Attached to the cluster 'train'", timeout=60_000)
    wait_for_new_steps(start_cell.locator(".nbdist-panel").first)
    Path("stop").touch()
    expect(start_cell).to_contain_text("finished training", timeout=30_000)
    expect(start_cell.locator(".jp-RenderedImage img")).to_have_count(1, timeout=30_000)
