"""Plots and tables of runs: the live plot, the saved image, the dashboard and sweeps.

`data/` computes what is shown. `live_plot`, `dashboard/` and `sweep/` send it to `frontend/`, which
draws it in the browser. `figure` draws the saved image, with one `panel` for each metric.
"""
