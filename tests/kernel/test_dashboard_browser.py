"""The dashboard in JupyterLab, and the exported page, in Chromium."""

import base64
import gzip
import re
import shutil
import subprocess
import sys
from pathlib import Path

from jupyterlab_support import BROWSER_MARKS, run_all_cells
from playwright.sync_api import expect
from support import wait_until

from nbdist.cli import main

pytestmark = BROWSER_MARKS
MARKUP = "</script><img src=x onerror=alert(1)>"
SECRET = "correct-horse-42"
SWEEP = f"""import nbdist, numpy as np
for lr, seed in (0.1, 0), (0.1, 1), (0.02, 0), (0.02, 1):
    name = {MARKUP!r} if (lr, seed) == (0.1, 0) else f"$run$ {{lr}} {{seed}}"
    nbdist.start_run(name, params=dict(lr=lr, seed=seed, width=8, note={SECRET!r} * (lr > 0.05)))
    for step in range(100):
        nbdist.log(loss=float("nan") if (lr, seed) == (0.1, 1) else lr + seed + abs(step - 90))
        nbdist.log(accuracy=step * lr)
    for step in 0, 50:
        text = nbdist.Text({MARKUP!r} + f" at {{step}}")
        image, histogram = nbdist.Image(np.eye(8)), nbdist.Histogram([1, 2, step])
        nbdist.log(reply=text, image=image, weights=histogram, step=step)
    open("model.txt", "w").close(); nbdist.log_artifact("model.txt")
nbdist.end_run()"""


def check_table_and_media(page):
    """Returns the rows and the panel of the loss, with the 4 runs of `SWEEP` selected."""
    table, panel = page.locator(".nbdist-table"), page.locator('.nbdist-panel[data-title="loss"]')
    rows, names = table.locator("tbody tr"), table.locator("td.nbdist-name span")
    table.get_by_label("Select all listed runs").check()
    expect(panel).to_have_attribute("data-line-count", "4")
    expect(names.last).to_have_text(f"#1 {MARKUP}")
    expect(table.get_by_title("Sort by width")).to_have_count(0)

    for expected in ["3", "1", "4", "2"], ["4", "1", "3", "2"]:  # NaN is last in both orders
        table.get_by_title("Sort by best loss").click()
        expect(names).to_have_text([re.compile(f"^#{number} ") for number in expected])
    expect(table.locator(".nbdist-best .nbdist-best-value")).to_contain_text(["0.02"])
    table.get_by_title("The best loss is its minimum").click()
    expect(rows.first.locator(".nbdist-best .nbdist-best-value")).to_have_text("91.02")
    for query, count in ("LR < 5e-2", 2), ("$run$ seed=0", 1), ("loss>91", 1), ("", 4):
        table.get_by_label("Filter runs").fill(query)
        expect(rows).to_have_count(count)

    texts = page.locator('[data-name="reply"] pre')
    expect(texts).to_have_text([f"{MARKUP} at 50"] * 4)
    page.get_by_label("Step of reply").fill("0")
    expect(texts).to_have_text([f"{MARKUP} at 0"] * 4)
    expect(page.locator('[data-name="image"] img').first).to_have_js_property("naturalWidth", 8)
    expect(page.locator('[data-name="weights"] .nbdist-media-bins')).to_have_count(4)
    expect(page.locator(".nbdist-artifacts")).to_contain_text("model.txt")
    expect(page.locator('img[src="x"]')).to_have_count(0)
    return rows, panel


def test_dashboard_in_jupyterlab(open_notebook):
    cell = "import weakref\nshown = nbdist.dashboard(); display(shown); shown = weakref.ref(shown)"
    page = run_all_cells(open_notebook, SWEEP, cell)
    page.locator(".nbdist-panel").first.wait_for(timeout=60_000)
    rows, panel = check_table_and_media(page)
    page.get_by_role("button", name="Group").click()
    expect(panel).to_contain_text("lr=0.02, note= (2 runs)")
    page.get_by_role("button", name="Metrics").click()
    page.get_by_label("accuracy", exact=True).uncheck()
    page.keyboard.press("Escape")
    expect(page.locator(".nbdist-panel")).to_have_count(1)

    min(Path().glob("**/runs/*.sqlite")).unlink()
    script = "import nbdist; nbdist.start_run('new'); nbdist.log(loss=1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    expect(rows.filter(has_text="#4 new")).to_have_count(1, timeout=30_000)
    rows.filter(has_text="#4 new").get_by_role("button", name="only").click()
    expect(panel).to_contain_text("rank 0")

    # Without its kernel, the saved notebook shows the dashboard in its last state.
    image = page.get_by_alt_text("the plot")
    expect(page.locator(".jp-RenderedHTML table").last).to_contain_text("#4 new", timeout=30_000)
    expect(image).to_be_hidden()
    page.keyboard.press("ControlOrMeta+s")
    wait_until(lambda: "#4 new" in Path("live.ipynb").read_text())
    shutil.copy("live.ipynb", "copy.ipynb")

    # A dashboard whose output is cleared ends its thread, and is collected.
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    probe = """import gc, threading; gc.collect()
assert shown() is None and "nbdist dashboard" not in str(threading.enumerate())"""
    execute = """code => jupyterapp.shell.currentWidget.sessionContext.session.kernel
        .requestExecute({code, silent: true}).done.then(reply => reply.content.status)"""
    wait_until(lambda: page.evaluate(execute, probe) == "ok")
    expect(open_notebook("copy.ipynb").get_by_alt_text("the plot").last).to_be_visible()


def test_exported_page_is_interactive_and_self_contained(browser, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", SWEEP], check=True)
    monkeypatch.setenv("SERVICE_PASSWORD", SECRET)  # it was not known when the runs were stored
    monkeypatch.setattr("nbdist.tracking.redaction.known_api_keys", set())
    assert main(["export", "1", "2", "3", "#4", "-o", "page.html"]) == 0
    html = Path("page.html").read_text()
    data = gzip.decompress(base64.b64decode(re.search(r'id="data">(.*?)<', html)[1])).decode()
    assert "Leon Sorokin" in html
    assert "<hidden>" in data
    assert SECRET not in data
    assert str(tmp_path) not in data

    with browser.new_context() as context:
        page, urls, errors = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url := (tmp_path / "page.html").as_uri())
        rows, panel = check_table_and_media(page)
        panel.locator(".u-over").hover()
        expect(page.locator(".nbdist-tooltip")).to_contain_text("$run$")
        page.get_by_role("button", name="Group").click()
        expect(panel).to_contain_text("(2 runs)")
        page.get_by_role("button", name="Group").click()
        rows.first.get_by_role("button", name="only").click()
        expect(panel).to_contain_text("rank 0")
        for scheme, color in ("dark", "rgb(17, 17, 17)"), ("light", "rgb(255, 255, 255)"):
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("body")).to_have_css("background-color", color)
    assert (urls, errors) == ([url], [])
