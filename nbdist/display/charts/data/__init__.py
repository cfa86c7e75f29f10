"""What the charts show, as plain arrays and records. Nothing here imports a drawing library.

`specs` names the points behind each line. `lines` reads them as `series`, downsamples them through
`selection`, and adds means, bands and `smoothing`. `frames` encodes lines for the browser, and
`curves` converts them for matplotlib. `final_values` reduces a series to one number.
"""
