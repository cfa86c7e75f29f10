"""A sweep's progress, table, curves and scatter plots.

`plot` shows them in a cell: a `widget` that draws the messages of `updates`, and a `fallback`.
`summary` has the text and the tables, which need no drawing library.
"""
