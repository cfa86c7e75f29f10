"""The widget of a sweep, which frontend/src/entries/sweep.ts draws."""

import anywidget
import traitlets

from ...bundles import read_bundle
from .updates import Message


class SweepWidget(anywidget.AnyWidget):
    """Holds the messages of `SweepEncoder`, and no reference to a run."""

    _esm = read_bundle("sweep")
    snapshot = traitlets.Dict().tag(sync=True)
    changes = traitlets.Dict().tag(sync=True)
    """Empty if nothing has changed since `snapshot`."""

    def send_update(self, is_snapshot: bool, message: Message) -> None:
        with self.hold_sync():
            if is_snapshot:
                self.snapshot = message
            self.changes = {} if is_snapshot else message

    def close(self) -> None:
        if self.comm:
            self.layout.close()
        super().close()
