"""A sweep's cell and its group in the dashboard, in JupyterLab in Chromium."""

from pathlib import Path

from jupyterlab_support import BROWSER_MARKS, run_all_cells
from playwright.sync_api import expect

pytestmark = BROWSER_MARKS

START_CELL = """%distributed start -n 2
import os, time

def fit_model(lr, activation):
    print("started with", lr)
    for step in range(20):
        nbdist.log(loss=abs(lr - 0.01) + len(activation) / (step + 1), accuracy=step * lr)
    if (lr, activation) == (0.1, "relu"):
        raise ValueError("<b>diverged")
    while lr == 1 and not os.path.exists("proceed"):
        time.sleep(0.02)

space = {"lr": [0.001, 0.01, 0.1, 1], "activation": ["relu", "sigmoid"]}"""
TIMEOUT = 60_000


def test_blocked_sweep_is_interactive_and_the_dashboard_groups_it(open_notebook):
    page = run_all_cells(
        open_notebook,
        START_CELL,
        'nbdist.run_sweep(fit_model, space, minimize="loss")',
        "nbdist.log(loss=1)",
        "nbdist.dashboard(nbdist.get_last_sweep(), nbdist.last_run())",
    )
    page.set_viewport_size({"width": 1280, "height": 1700})
    view, progress = page.locator(".nbdist-sweep"), page.locator(".nbdist-sweep-progress")
    expect(progress).to_contain_text(
        "6 of 8 trials (5 finished, 1 failed, 2 running), about", timeout=TIMEOUT
    )
    names = view.locator("td.nbdist-name span")
    expect(view.locator("[data-title=loss]")).to_have_attribute(
        "data-line-count", "8", timeout=TIMEOUT
    )
    expect(names.first).to_have_text("trial 2 ★")
    expect(view.locator("[data-param=lr]")).to_have_attribute("data-scale", "log")
    expect(view.locator("[data-param=activation] .nbdist-point")).to_have_count(6)
    for _ in range(2):
        view.get_by_title("Sort by lr").click()
    expect(names.first).to_have_text("trial 7")
    names.first.click()
    expect(view.locator("[data-title=loss]")).to_have_attribute("data-line-count", "7")
    view.get_by_text("failed", exact=True).click()
    expect(view.locator(".nbdist-traceback")).to_contain_text('raise ValueError("<b>diverged")')

    Path("proceed").touch()
    expect(progress).to_contain_text("8 of 8 trials (7 finished, 1 failed) in", timeout=TIMEOUT)
    expect(page.get_by_text("<Sweep 'fit_model'")).to_be_attached(timeout=TIMEOUT)
    expect(view).to_have_count(1)
    dashboard = page.locator(".nbdist-dashboard")
    heading = dashboard.get_by_text("fit_model (8 trials)")
    heading.wait_for(timeout=TIMEOUT)
    expect(dashboard.locator("tbody tr")).to_have_count(2)
    heading.click()
    expect(dashboard.locator("tbody tr")).to_have_count(10)
    dashboard.get_by_label("Draw fit_model", exact=True).click()
    expect(dashboard).to_contain_text("9 runs, 1 selected")


def test_background_sweep_survives_a_reload_and_stops(open_notebook):
    cell = 'sweep = nbdist.run_sweep(fit_model, space, minimize="loss", background=True)'
    page = run_all_cells(open_notebook, START_CELL, cell)
    page.set_viewport_size({"width": 1280, "height": 1700})
    progress = page.locator(".nbdist-sweep-progress")
    expect(progress).to_contain_text("6 of 8 trials", timeout=TIMEOUT)
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page = open_notebook("live.ipynb")
    expect(page.locator(".nbdist-sweep tbody tr")).to_have_count(8, timeout=TIMEOUT)
    page.get_by_role("button", name="Stop").click()
    expect(progress).to_contain_text("1 failed, 2 interrupted) in", timeout=TIMEOUT)
    expect(page.locator(".nbdist-sweep [data-status=interrupted]")).to_have_count(2)
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(page.get_by_alt_text("the plot")).to_be_visible(timeout=TIMEOUT)
    expect(page.get_by_text("Trial 4 failed")).to_be_visible()
