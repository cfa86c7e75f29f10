"""The live plot and background cells, in JupyterLab in Chromium."""

import math
import re

from jupyterlab_support import BROWSER_MARKS, run_all_cells, wait_for_new_steps
from playwright.sync_api import expect
from support import wait_until

pytestmark = BROWSER_MARKS

LOGGING_CELL = """%%distributed
import os, random, time
for step in range(1_000_000):
    nbdist.log(long=step % 1000 + 5000 * (step == 123_457) + nbdist.rank())
nbdist.log({"<b>note": nbdist.Text("<i>first")})
while not nbdist.allreduce(os.path.exists("stop")):
    nbdist.log({"<b>loss": random.random() + nbdist.rank()})
    time.sleep(0.02 * nbdist.rank())
    nbdist.barrier()"""


def read_canvas(panel):
    return panel.locator("canvas").first.evaluate("canvas => canvas.toDataURL()")


def read_x_range(panel):
    return [float(panel.get_attribute(f"data-x-{end}")) for end in ("min", "max")]


def move_to_step(panel, step, height_fraction=0.5, x_offset=0):
    box, (low, high) = panel.locator(".u-over").bounding_box(), read_x_range(panel)
    x = box["x"] + box["width"] * (step - low) / (high - low) + x_offset
    panel.page.mouse.move(x, box["y"] + box["height"] * height_fraction)


def zoom_around_step(panel, step):
    previous_range = read_x_range(panel)
    move_to_step(panel, step, x_offset=-5)
    panel.page.mouse.down()
    move_to_step(panel, step, x_offset=5)
    panel.page.mouse.up()
    wait_until(lambda: read_x_range(panel) != previous_range)


def read_tooltip(page):
    """Returns the step, and the values from the highest."""
    tooltip = page.locator(".nbdist-tooltip")
    step = re.match(r"step ([\d,]+)", tooltip.inner_text())[1]
    texts = [step, *tooltip.locator(".nbdist-value").all_inner_texts()]
    step, *values = (float(text.replace(",", "")) for text in texts)
    return int(step), values


def check_controls_of_blocked_cell(page, panel, other_panel):
    move_to_step(panel, 500_000)
    step, values = read_tooltip(page)
    assert abs(step - 500_000) < 10_000
    assert values == [step % 1000 + 1, step % 1000]
    expect(other_panel.locator("header")).to_contain_text(re.compile(r"step \d"))
    move_to_step(panel, 123_457, height_fraction=0.07)
    assert read_tooltip(page) == (123_457, [5458, 5457])

    page.get_by_label("Smoothing").fill("8")  # 1,000 points, which is the period
    move_to_step(panel, 500_000)
    assert read_tooltip(page)[1] == [500.5, 499.5]
    page.get_by_label("Smoothing").fill("0")

    theme_command = (
        "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
    )
    for operate_control in [
        page.get_by_role("button", name="Log scale").click,
        page.get_by_role("button", name="Time", exact=True).click,
        lambda: page.evaluate(theme_command),
    ]:
        image = read_canvas(panel)
        operate_control()
        wait_until(lambda image=image: read_canvas(panel) != image)
    assert read_x_range(panel)[1] < 1000
    page.get_by_role("button", name="Step", exact=True).click()

    for line_count in "12":
        other_panel.get_by_role("button", name="rank 1").click()
        expect(panel).to_have_attribute("data-line-count", line_count)


def test_live_plot_is_interactive_during_and_after_its_cell(open_notebook, tmp_path):
    page = run_all_cells(open_notebook, LOGGING_CELL)
    panel, loss_panel = (page.locator(f'[data-title="{name}"]') for name in ("long", "<b>loss"))
    loss_panel.wait_for(timeout=60_000)
    wait_for_new_steps(loss_panel)
    expect(panel.locator(".nbdist-value")).to_have_text(["999", "1000"], timeout=30_000)
    expect(page.get_by_text("Rank 1 is the straggler")).to_be_visible(timeout=30_000)
    expect(page.locator(".nbdist-media pre").first).to_have_text("<i>first", timeout=30_000)
    # An overview replaces the tails, whose points are not smoothed.
    wait_until(lambda: int(panel.get_attribute("data-point-count")) > 2000)
    check_controls_of_blocked_cell(page, panel, loss_panel)

    for _ in range(3):
        zoom_around_step(panel, 700_123)
    low, high = read_x_range(panel)
    assert read_x_range(loss_panel) == [low, high]
    overview_count = panel.get_attribute("data-point-count")
    (tmp_path / "stop").touch()
    point_count = 2 * (math.ceil(high) - math.floor(low) + 1)
    assert point_count < 200 < int(overview_count)
    expect(panel).to_have_attribute("data-point-count", str(point_count), timeout=30_000)
    move_to_step(panel, 700_123)
    assert read_tooltip(page) == (700_123, [124, 123])
    page.get_by_role("button", name="Reset zoom").click()
    wait_until(lambda: read_x_range(panel)[1] > 1_000_000)

    page.get_by_text("System", exact=True).click()
    memory_panel = page.locator('[data-title="memory"]')
    memory_panel.scroll_into_view_if_needed()
    expect(memory_panel).to_have_attribute("data-line-count", "2")
    expect(memory_panel).to_contain_text(" MB")
    expect(page.locator(".jp-RenderedImage img")).to_be_hidden()
    page.keyboard.press("ControlOrMeta+s")
    wait_until(lambda: "image/png" in (tmp_path / "live.ipynb").read_text())

    assert panel.bounding_box()["y"] == loss_panel.bounding_box()["y"]
    page.set_viewport_size({"width": 700, "height": 1200})
    wait_until(lambda: panel.bounding_box()["y"] < loss_panel.bounding_box()["y"])


def test_background_cell_updates_and_stop_button_interrupts_it(open_notebook):
    background_cell = """%%distributed --background
import itertools, time
for step in itertools.count():
    nbdist.log(x=step); print("tick", step); time.sleep(0.2)"""
    page = run_all_cells(open_notebook, background_cell, "print('the kernel is', 'free')")
    cell = page.locator(".jp-CodeCell").nth(1)
    page.get_by_text("the kernel is free").wait_for(timeout=60_000)
    wait_for_new_steps(cell.locator(".nbdist-panel").first)
    cell.get_by_role("button", name="rank 0").first.click()
    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    page.evaluate("jupyterapp.commands.execute('notebook:move-cell-up')")  # replaces the view
    cell = page.locator(".jp-CodeCell").first
    expect(cell.get_by_role("button", name="rank 0", pressed=False)).to_be_visible()
    expect(cell).to_contain_text("tick 12")
    cell.get_by_role("button", name="Stop").click()
    expect(cell).to_contain_text("The background cell was interrupted.")
    expect(cell.locator(".jp-RenderedImage img")).to_have_count(1)
