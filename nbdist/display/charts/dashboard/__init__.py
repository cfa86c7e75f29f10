"""The dashboard, which compares runs, as a widget and as an exported page.

`run_source` follows the store, `controls` holds the user's choices, and `state` derives from both
what is shown. `widget` sends that to the browser, and `page` writes its own copy into a file.
"""
