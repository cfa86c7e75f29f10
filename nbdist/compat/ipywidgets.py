"""A widget that is connected only while it is displayed.

ipywidgets opens a comm in a widget's constructor and keeps the widget alive until `close`, after
which it cannot be displayed again. Reopening needs a new `_model_id`, and `_repr_mimebundle_`,
which `close` overwrites.
"""

from typing import Any

import anywidget


class OnDemandWidget(anywidget.AnyWidget):
    """Opens its comm when `model_id` is first read, also after `close`."""

    def prepare_connection(self) -> None:
        """Is called before the comm opens, to set the traits that are sent with it."""

    def open(self) -> None:
        """Does nothing, since the constructor calls it."""

    @property
    def model_id(self) -> str:
        if self.comm is None:
            self._model_id = None
            self.__dict__.pop("_repr_mimebundle_", None)
            self.layout: Any = {}
            self.prepare_connection()
            super().open()
        return str(self.comm.comm_id)

    def close(self) -> None:
        if self.comm:
            self.layout.close()
            super().close()
