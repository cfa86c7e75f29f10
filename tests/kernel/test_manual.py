"""The manual: its examples run and print what it shows, and its reference and links are whole."""

import importlib
import inspect
import pkgutil
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from support import ROOT, Kernel, run_script

# Their examples are code for the ranks. Those of other pages are cells of a notebook.
SCRIPT_PAGES = [
    "algorithms",
    "backend",
    "collectives",
    "comet",
    "coming-from",
    "metrics",
    "training",
]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("docs/guides/*.md")])]


def read_code_blocks(page):
    """Returns each fenced block's language and text."""
    return re.findall(r"^```(\S*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def unfold_ranks(text):
    """Whether equal lines are folded depends on when they arrive."""
    return re.sub(r"(?m)^\[0-1\] (.*)", r"[0] \1\n[1] \1", text)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPT_PAGES)
def test_script_examples_run(name):
    blocks = read_code_blocks(ROOT / f"docs/{name}.md")
    examples = [text for language, text in blocks if language == "python"]
    result = run_script("\n".join([*examples, "print('done')"]), 2)
    assert examples
    assert (result.returncode, result.stdout.count("done")) == (0, 2), result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("cluster_registry")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in SCRIPT_PAGES and "```python" in page.read_text()],
    ids=lambda page: page.stem,
)
def test_notebook_examples_run(page, tmp_path):
    """A `text` block has parts of the previous cell's output, and names the error if it raises."""
    with Kernel(tmp_path) as kernel:
        for (language, code), following in pairwise([*read_code_blocks(page), ("", "")]):
            if language == "sh" and code.startswith("nbdist ") and "train.py" not in code:
                code = f"%%sh -e\nPATH={Path(sys.executable).parent}:$PATH\n{code}"
            elif language != "python":
                continue
            reply = kernel.run(code)
            output = reply.text + reply.traceback
            expected = following[1] if following[0] == "text" else ""
            assert bool(reply.error) == ("Error" in expected), code + output
            for line in unfold_ranks(expected).splitlines():
                pattern = ".*".join(map(re.escape, line.split("…")))
                assert re.search(pattern, unfold_ranks(output)), output


def list_reference_entries():
    """Returns the full names that the reference's directives select, members included."""
    names, module = [], ""
    directives = r"\.\. (\w+):: ([\w.]+)(?:.*\n +:members:([\w,\s]+))?"
    for kind, name, members in re.findall(directives, (ROOT / "docs/reference.md").read_text()):
        if kind == "currentmodule":
            module = name
        else:
            name = name if "." in name else f"{module}.{name}"
            names += [name, *(f"{name}.{member}" for member in re.findall(r"\w+", members))]
    return names


@pytest.mark.parametrize("module", ["nbdist", "nbdist.torch", "nbdist.lightning", "nbdist.comet"])
def test_reference_lists_every_public_name(module):
    public_names = {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    assert not public_names - set(list_reference_entries())


def test_every_callable_of_the_reference_has_an_example():
    values = {name: pkgutil.resolve_name(name) for name in list_reference_entries()}
    callables = [name for name, value in values.items() if callable(value)]
    assert not [name for name in callables if "Example:" not in inspect.getdoc(values[name])]


def test_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert not [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme]


def test_links_resolve_to_files_and_headings():
    for page in *PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb"):
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], page
