"""Brings cells up to date after a page reload, when JupyterLab ignores their output messages.

- `record`: one cell's outputs, as a page that had received every message would hold them.
- `recorder`: keeps the records, and reports the failures that no page has shown.
- `synchronizer`: a widget with no view, which copies the records into a reloaded page's cells.
"""
