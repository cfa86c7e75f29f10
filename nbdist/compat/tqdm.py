"""Patches of tqdm."""

import functools
import io
import itertools
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbdist.system.import_hook import call_after_import


def replace_widget_bars_with_text() -> None:
    """Makes `tqdm.notebook` and `tqdm.auto` draw text bars. tqdm has no setting for that."""

    def patch_notebook_module(module: ModuleType) -> None:
        standard = sys.modules["tqdm.std"]
        vars(module).update(
            tqdm=standard.tqdm,
            tqdm_notebook=standard.tqdm,
            trange=standard.trange,
            tnrange=standard.trange,
        )

    call_after_import("tqdm.notebook", patch_notebook_module)


@dataclass
class _StatusPrinter:
    """Replaces a bar's `sp`, the function that writes its text."""

    bar_id: int
    text: str = ""

    def __call__(self, text: str) -> None:
        self.text = text


def redirect_progress_bars(
    streams: Collection[object], draw_bar: Callable[[int, str, bool], None]
) -> None:
    """Makes bars on `streams` call `draw_bar(bar_id, text, is_closed)` instead of writing.

    tqdm addresses a bar by its distance from the cursor, which any other output changes. Bars on
    other files, and those that a fork creates, are unaffected.
    """
    pid, bar_ids = os.getpid(), itertools.count()

    def patch_standard_module(module: ModuleType) -> None:
        bar_class = module.tqdm
        create_original_printer = bar_class.status_printer
        close_original = bar_class.close

        def create_printer(file: object) -> Any:
            if os.getpid() == pid and file in streams:
                return _StatusPrinter(next(bar_ids))
            return create_original_printer(file)

        def display_bar(bar: Any, msg: str | None = None, pos: int | None = None) -> bool:
            del pos  # tqdm passes it by name
            bar.sp(str(bar) if msg is None else msg)
            if not bar.disable:  # which `close` sets first
                draw_bar(bar.sp.bar_id, bar.sp.text, False)
            return True

        def close_bar(bar: Any) -> None:
            if not bar.disable:
                bar.fp = io.StringIO()  # receives the final newline
                close_original(bar)
                draw_bar(bar.sp.bar_id, bar.sp.text, True)

        bar_class.status_printer = staticmethod(create_printer)
        _override_method(bar_class, "display", display_bar)
        _override_method(bar_class, "close", close_bar)
        _override_method(bar_class, "clear", lambda *_, **__: None)  # as `tqdm.notebook` does

    call_after_import("tqdm.std", patch_standard_module)


def _override_method(bar_class: Any, name: str, override: Callable[..., Any]) -> None:
    """`override` applies only to bars that have a `_StatusPrinter`."""
    original = getattr(bar_class, name)

    @functools.wraps(original)
    def dispatch_call(bar: Any, *args: Any, **kwargs: Any) -> Any:
        is_redirected = isinstance(getattr(bar, "sp", None), _StatusPrinter)
        return (override if is_redirected else original)(bar, *args, **kwargs)

    setattr(bar_class, name, dispatch_call)
