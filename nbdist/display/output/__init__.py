"""A job's text, progress bars, rich output and errors.

`observer` splits each rank's text into lines and `live_rows` with a `terminal_emulator`, and passes
all output through `deduplication`. `terminal`, `notebook` and `background` display the result. In
a notebook, `limiter` and `display_limiter` truncate it, and `history` implements `clear_output`
for each rank. For a sweep, `sweep` and `trial_output` replace the ranks' output. `flame_graph`
renders the result of `--profile`.
"""
