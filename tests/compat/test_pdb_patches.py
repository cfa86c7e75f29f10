"""What `nbdist.compat.pdb` and `patch_post_mortem` assume of pdb and IPython."""

import pdb
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbdist.compat.ipython import patch_post_mortem
from nbdist.compat.pdb import RedirectedPdb, detach_debuggers


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    yield InteractiveShell.instance(config=Config(HistoryManager=Config(enabled=False)))
    InteractiveShell.clear_instance()


def test_interrupt_at_the_prompt_reaches_the_debugged_code(shell):
    shown_prompts = []

    class InterruptedPdb(RedirectedPdb):
        def read_line(self, prompt):
            shown_prompts.append(prompt)
            raise KeyboardInterrupt

    debugger = InterruptedPdb()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        debugger.set_trace()
        shown_prompts.append("resumed")
    assert (shown_prompts, pdb.Pdb._last_pdb_instance) == (["ipdb> "], debugger)
    detach_debuggers()
    assert pdb.Pdb._last_pdb_instance is None


def test_debug_magic_calls_the_patched_method(shell):
    calls = []
    patch_post_mortem(shell, lambda: calls.append("called") or True)
    shell.run_line_magic("debug", "")
    assert calls == ["called"]
