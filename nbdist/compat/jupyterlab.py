"""The class names of JupyterLab's outputs and widgets, which are not a documented interface.

JupyterLab prefers a widget to every other MIME type of its output, even if it cannot load the
widget. So the fallback is the next output, and a style sheet in the previous one selects between
them. An untrusted notebook drops both the style sheet and the widget.
"""

LIVE_WIDGET_CLASS = "nbdist-live"

_OUTPUT = ":is(.jp-OutputArea-child, .output_container)"  # in JupyterLab, and in VS Code
_HAS_LIVE_WIDGET = (
    f":has(.{LIVE_WIDGET_CLASS}:not(.jupyter-widgets-disconnected))"
    ":not(:has(.jupyter-widgets-error-widget))"
)
_STYLE_OUTPUT = f"{_OUTPUT}:has(style.nbdist-fallback)"

FALLBACK_STYLE_HTML = (
    f'<style class="nbdist-fallback">{_STYLE_OUTPUT},'
    f"{_STYLE_OUTPUT} + :not({_HAS_LIVE_WIDGET}),"
    f"{_STYLE_OUTPUT} + {_HAS_LIVE_WIDGET} + * {{display: none !important}}</style>"
)
