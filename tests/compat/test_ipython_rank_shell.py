"""What nbdist.compat.ipython_rank_shell assumes about IPython, checked in a rank's shell."""

import pytest
from support import get_failures


@pytest.fixture
def rank(two_rank_cluster):
    return two_rank_cluster.options(ranks=[0])


def test_exit_raises_system_exit(rank):
    assert get_failures(rank, "exit()")[0].name == "SystemExit"


def test_cells_are_named_by_number(rank):
    rank.execute("import sys\nfile_name = sys._getframe().f_code.co_filename", cell_number=77)
    assert rank.pull("file_name", rank=0).startswith("<ipython-input-77-")


def test_old_cell_sources_are_evicted(rank):
    rank.execute("""
        import linecache, types
        from IPython.core.compilerop import CachingCompiler
        from nbdist.compat.ipython_rank_shell import name_cells_by_number
        compiler = CachingCompiler()
        name_cells_by_number(types.SimpleNamespace(compile=compiler), max_cached_cells=1)
        names = [compiler.cache(code, 9000) for code in ("def f(): pass", "1", "2")]
        assert [name in linecache.cache for name in names] == [True, False, True]
        assert list(compiler._filename_map) == [names[0], names[2]]
    """)


def test_history_is_cleared(rank):
    for _ in range(5):
        rank.execute("display(1)", cell_number=88)
    rank.execute("""
        history = get_ipython().history_manager
        assert len(history.input_hist_raw) == len(history.input_hist_parsed) == 5
        assert 88 not in history.outputs and "_i88" not in globals()
    """)


def test_text_is_sent_before_displays(rank, capsys):
    rank.execute("print(1); display(2); print(3); 4")
    assert capsys.readouterr().out == "[0] 1\n[0] 2\n[0] 3\n[0] 4\n"


def test_only_errors_that_end_cell_become_failures(rank, capsys):
    code = "class BrokenRepr:\n    def _repr_html_(self): 1 / 0\ndisplay(BrokenRepr()); {}[0]"
    assert get_failures(rank, code)[0].name == "KeyError"
    assert "ZeroDivisionError" in capsys.readouterr().err
