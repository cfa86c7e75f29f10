"""Reads the JavaScript that `npm run build` bundles from `charts/frontend/src/entries/`."""

from importlib.resources import files


def read_bundle(entry_name: str) -> str:
    return files("nbdist.display").joinpath(f"charts/static/{entry_name}.js").read_text("utf-8")
