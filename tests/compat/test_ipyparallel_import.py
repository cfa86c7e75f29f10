"""What nbdist.compat.ipyparallel_import saves, in a process that has not imported ipyparallel."""

import pytest
from support import run_script


@pytest.mark.parametrize(("is_patched", "expected"), [(False, "True True"), (True, "False False")])
def test_controller_import_reads_no_entry_points_and_no_numpy(is_patched, expected):
    source = f"""
        import sys
        from nbdist.compat.ipyparallel_import import *
        paths = []
        sys.addaudithook(lambda event, args: event == "open" and paths.append(str(args[0])))
        if {is_patched}:
            skip_launcher_search()
            import_scheduler_without_numpy()
        import ipyparallel.controller.app
        print(any(path.endswith("entry_points.txt") for path in paths), "numpy" in sys.modules)
    """
    result = run_script(source)
    assert result.stdout.strip() == expected, result.stderr
