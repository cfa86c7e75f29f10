"""Page reloads and kernel restarts, in JupyterLab in Chromium."""

import re
from pathlib import Path

import nbformat
from jupyterlab_support import BROWSER_MARKS, run_all_cells, write_notebook
from nbconvert import HTMLExporter
from playwright.sync_api import expect

pytestmark = BROWSER_MARKS

TIMEOUT = {"timeout": 60_000}
LIVE_CHART = ".nbdist-panel:visible"
FALLBACK_IMAGE = ".jp-RenderedImage img:visible"
WIDGET_ERRORS = re.compile("model not found|Loading widget|javascript error|nbdist-live")
# Prints the name of each file that the test creates, and fails after the last.
JOB_CODE = """import os, time
from IPython.display import HTML, display
for name in {names}:
    while not nbdist.allreduce(os.path.exists(name)):
        nbdist.log(loss=time.time() % 1); time.sleep(0.1)
    print("passed", name); display(HTML(f"<b>rich {{name}}</b>"))
raise ValueError(name.upper())"""


def create_job_cell(options, *names):
    return f"%%distributed {options}\n{JOB_CODE.format(names=names)}"


def get_output(page, index):
    return page.locator(".jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")


def expect_text(locator, text):
    expect(locator).to_contain_text(text, use_inner_text=True, **TIMEOUT)


def expect_no_widget_error(page):
    expect(page.locator("body")).not_to_contain_text(WIDGET_ERRORS, use_inner_text=True)


def expect_static_output(page, output):
    expect(output.locator("img:visible")).to_have_count(1, **TIMEOUT)
    expect(output.locator("button:visible, canvas:visible")).to_have_count(0)
    expect_no_widget_error(page)


def run_cell(page, index, source=None):
    """Replaces the cell's code with `source`, if given. Does not wait for the cell."""
    page.evaluate(
        """async ([index, source]) => {
            const panel = jupyterapp.shell.currentWidget;
            await panel.sessionContext.ready;
            panel.content.activeCellIndex = index;
            if (source) panel.model.cells.get(index).sharedModel.setSource(source);
            jupyterapp.commands.execute("notebook:run-cell");
        }""",
        [index, source],
    )


def save_notebook(page):
    """Returns the saved cells."""
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    notebook = nbformat.read("live.ipynb", 4)
    nbformat.validate(notebook)
    return notebook.cells


def reload_page(page):
    page.on("dialog", accept_dialog := lambda dialog: dialog.accept())
    page.reload()
    page.remove_listener("dialog", accept_dialog)
    page.locator(".jp-CodeCell").first.wait_for(**TIMEOUT)


def test_background_cell_catches_up_after_reloads(open_notebook):
    job_cell = create_job_cell("--background", "a", "b", "c", "d")
    page = run_all_cells(open_notebook, "%distributed start -n 2", job_cell)
    output = get_output(page, 2)
    stop_button = output.get_by_role("button", name="Stop")
    expect(stop_button).to_be_visible(**TIMEOUT)
    page.evaluate("jupyterapp.shell.currentWidget.context.revert()")  # Reload Notebook from Disk
    Path("a").touch()
    expect_text(output, "rich a")

    reload_page(page)  # the saved cell has no output
    expect_text(output, "passed a")
    Path("b").touch()
    expect_text(output, "rich b")
    expect(output.locator(LIVE_CHART)).to_have_count(1, **TIMEOUT)
    expect(stop_button).to_be_visible()

    for execution_count in 4, 5:
        run_cell(page, 2)
        expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text(
            f"[{execution_count}]:", **TIMEOUT
        )
    expect(output.get_by_text("a background cell is still running")).to_have_count(1)
    Path("c").touch()
    expect_text(output, "rich c")
    expect(output.get_by_text("passed a")).to_have_count(1)
    expect(output.locator(LIVE_CHART)).to_have_count(1)
    expect(stop_button).to_be_visible()

    save_notebook(page)
    url = page.url
    page.goto("about:blank")
    Path("d").touch()  # the job ends while no page is open
    page.goto(url)
    expect_text(output, "The background cell failed.")
    expect(stop_button).to_have_count(0)
    expect_no_widget_error(page)
    outputs = save_notebook(page)[2].outputs
    text = "".join(item.get("text", "") for item in outputs)
    assert re.findall(r"passed (\w)", text) == list("abcd")
    assert "ValueError" in text
    assert sum("image/png" in item.get("data", {}) for item in outputs) == 1


def test_saved_dashboard_gets_its_later_image_after_a_reload(open_notebook):
    runs = "nbdist.Run(name='first'), nbdist.Run(name='second')"
    page = run_all_cells(open_notebook, f"(dashboard := nbdist.dashboard({runs}))", "")
    table = get_output(page, 1).locator(".jp-RenderedHTML table")  # in the hidden fallback
    expect(table).to_contain_text("second", **TIMEOUT)
    save_notebook(page)
    run_cell(page, 2, "dashboard.runs.value = dashboard.runs.value[:1]")
    expect(table).not_to_contain_text("second", **TIMEOUT)
    reload_page(page)
    expect(table).to_contain_text("first", **TIMEOUT)
    expect(table).not_to_contain_text("second", **TIMEOUT)


def test_foreground_cell_keeps_an_image_and_its_failure(open_notebook):
    page = run_all_cells(open_notebook, "%distributed start -n 2", create_job_cell("", "a", "b"))
    output = get_output(page, 2)
    expect(output.locator(LIVE_CHART)).to_have_count(1, **TIMEOUT)
    expect(output.locator(FALLBACK_IMAGE)).to_have_count(0)

    reload_page(page)  # the kernel is blocked, and the saved cell has no output
    expect(output.locator(FALLBACK_IMAGE)).to_have_count(1, **TIMEOUT)
    Path("a").touch()
    expect_text(output, "passed a")
    expect_no_widget_error(page)
    assert "image/png" in str(save_notebook(page)[2].outputs)

    reload_page(page)
    Path("b").touch()
    expect_text(output, "ValueError: B")
    expect(output.locator(LIVE_CHART)).to_have_count(1, **TIMEOUT)
    expect(output.locator(FALLBACK_IMAGE)).to_have_count(0)

    saved_cells = save_notebook(page)
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect_static_output(page, output)

    # An edited file is not trusted.
    saved_cells[0].source += " "
    write_notebook("copy.ipynb", saved_cells)
    expect_static_output(page, get_output(open_notebook("copy.ipynb"), 2))

    page.set_content(HTMLExporter().from_filename("copy.ipynb")[0])
    expect_static_output(page, get_output(page, 2))


def test_restart_removes_controls_and_inherited_job_catches_up(open_notebook):
    job_cell = create_job_cell("--background", "a", "b")
    start_cell = "%distributed start -n 2 --name reload --detach"
    page = run_all_cells(open_notebook, start_cell, job_cell, "%distributed dashboard")
    output = get_output(page, 2)
    dashboard = get_output(page, 3)
    for widget_output in output, dashboard:
        expect(widget_output.locator(LIVE_CHART)).to_have_count(1, **TIMEOUT)
        expect(widget_output.locator("img")).to_have_count(1, **TIMEOUT)
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    for widget_output in output, dashboard:
        expect_static_output(page, widget_output)

    run_cell(page, 0)
    run_cell(page, 1, "%distributed attach")
    expect(page.get_by_role("button", name="Stop")).to_be_visible(**TIMEOUT)
    save_notebook(page)
    reload_page(page)
    Path("a").touch()
    expect_text(get_output(page, 1), "passed a")
    expect(output).to_contain_text("model not found", **TIMEOUT)  # in a hidden output
    expect_static_output(page, output)
    page.get_by_role("button", name="Stop").click()
    expect_text(get_output(page, 1), "The background cell was interrupted.")
    run_cell(page, 0, "%distributed stop")
    expect_text(get_output(page, 0), "Stopped 2 ranks")


def test_server_without_anywidget_shows_an_image_and_a_deleted_cells_failure(open_notebook):
    page = run_all_cells(open_notebook, "%distributed start -n 2", "", "")
    expect_text(get_output(page, 1), "2 ranks")
    page.route("**/extensions/anywidget/**", lambda route: route.abort())
    reload_page(page)
    run_cell(page, 3, create_job_cell("--background", "a"))
    expect(get_output(page, 3).locator(FALLBACK_IMAGE)).to_have_count(1, **TIMEOUT)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    expect_no_widget_error(page)

    page.evaluate("jupyterapp.commands.execute('notebook:delete-cell')")
    Path("a").touch()
    run_cell(page, 1, "nbdist.current_cluster()._ranks.background_jobs[0].wait_until_finished(30)")
    run_cell(page, 2, "pass")
    notice = page.get_by_text("Cell In[3] failed")
    expect_text(notice, "ValueError: A")


def test_concurrent_cells_have_their_own_output_and_stop_button(open_notebook):
    code = """import itertools, time
for step in itertools.count():
    nbdist.log(loss=(1 + nbdist.rank()) / (1 + step)); time.sleep(0.1)
    if step == 5: print("looping on", nbdist.rank())"""
    cells = [f"%%distributed --ranks {ranks} --background\n{code}" for ranks in ("0,1", "2")]
    page = run_all_cells(open_notebook, "%distributed start -n 3", *cells)
    page.set_viewport_size({"width": 1280, "height": 1700})
    first, second = get_output(page, 2), get_output(page, 3)
    expect_text(first, "looping on 1")
    expect_text(second, "looping on 2")
    expect(first).not_to_contain_text("looping on 2")
    run_cell(page, 3)
    expect_text(second, "still running on rank 2 (In[4], `import itertools, time`)")
    expect(second.locator(LIVE_CHART)).to_have_count(1, **TIMEOUT)
    first.get_by_role("button", name="Stop").click()
    expect_text(first, "The background cell was interrupted.")
    expect(second.get_by_role("button", name="Stop")).to_be_visible()

    run_cell(page, 3, cells[0])  # this cell now has two jobs
    expect_text(second, "looping on 1")
    run_cell(page, 3)
    expect_text(second, "still running on ranks 0-1")
    expect(second.get_by_role("button", name="Stop")).to_have_count(2, **TIMEOUT)
    expect(second.get_by_text("looping on 2")).to_have_count(1)
