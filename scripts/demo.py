"""Runs a notebook without a browser, prints its text output, and saves it as an HTML page."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter


def print_output(cell: nbformat.NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        if output.output_type == "stream":
            print(output.text, end="", flush=True)


def main(notebook_path: Path, html_path: Path) -> None:
    html_path.parent.mkdir(parents=True, exist_ok=True)
    notebook = nbformat.read(notebook_path, as_version=4)
    client = NotebookClient(
        notebook, on_cell_executed=print_output, store_widget_state=False, timeout=600
    )
    client.extra_arguments = ["--log-level=ERROR"]
    client.execute(cwd=html_path.parent)
    html, _ = HTMLExporter().from_notebook_node(
        notebook, {"metadata": {"name": notebook_path.stem}}
    )
    html_path.write_text(html, encoding="utf-8")
    print(f"\nThe notebook with its plots: {html_path.resolve()}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
