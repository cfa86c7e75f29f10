"""The behaviour of IPython and ipykernel that nbdist.compat.ipython and the magics rely on."""

import sys

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from nbdist.compat.ipython import get_running_kernel
from nbdist.magics.routing import CellRouter


@pytest.fixture(scope="module", autouse=True)
def _import_compat_in_kernel(kernel):
    kernel.run_checked("""
        from nbdist.compat.ipython import *
        shell, kernel = get_ipython(), get_running_kernel()
    """)


def test_get_running_kernel_returns_the_kernel(kernel):
    assert kernel.evaluate_expression("type(kernel).__name__") == "IPythonKernel"


def test_get_running_kernel_returns_none_outside_a_kernel(monkeypatch):
    assert get_running_kernel() is None
    monkeypatch.delitem(sys.modules, "IPython")
    assert get_running_kernel() is None


def test_cell_numbers_match_the_execution_count(kernel):
    reply = kernel.run_checked("""
        filename = (lambda: None).__code__.co_filename
        print(get_running_cell_number(shell), get_cell_numbers(shell)[filename])
    """)
    [execute_input] = reply.get_contents("execute_input")
    assert reply.text.split() == [str(execute_input["execution_count"])] * 2


def test_added_cell_number_appears_in_tracebacks(kernel):
    reply = kernel.run("""
        import linecache
        linecache.cache["remote-cell"] = 6, None, ["1 / 0\\n"], "remote-cell"
        get_cell_numbers(shell)["remote-cell"] = 777
        exec(compile("1 / 0", "remote-cell", "exec"))
    """)
    assert "Cell In[777]" in reply.traceback


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"allow_stdin": True}, "True True"),
        ({"allow_stdin": False}, "False True"),
        ({"allow_stdin": False, "silent": True}, "False False"),
        ({"allow_stdin": False, "store_history": False}, "False False"),
    ],
)
def test_current_request_has_the_client_flags(kernel, flags, expected):
    kernel.client.execute("request = get_current_request(kernel)", reply=True, timeout=20, **flags)
    assert kernel.evaluate_expression("allows_stdin(request), is_user_cell(request)") == expected


def test_publish_output_addresses_a_finished_cell(kernel):
    finished_cell = kernel.run_checked("request = get_current_request(kernel)")
    kernel.client.execute(
        "publish_output(kernel, 'stream', {'name': 'stdout', 'text': 'late'}, request)",
        reply=True,
        timeout=20,
    )
    while (message := kernel.client.get_iopub_msg(timeout=20))["msg_type"] != "stream":
        pass
    assert message["content"]["text"] == "late"
    assert message["parent_header"] == finished_cell.messages[0]["parent_header"]


def test_patched_inspection_receives_the_cell_and_falls_back(kernel):
    kernel.run_checked("""
        def inspect_code(code, cursor, detail_level):
            if code.startswith("# patched"):
                data = {"text/plain": f"{cursor} {detail_level}"}
                return {"status": "ok", "found": True, "data": data, "metadata": {}}
        patch_inspection(kernel, inspect_code)
    """)

    def get_help_text(code, **options):
        reply = kernel.client.inspect(code, reply=True, timeout=20, **options)
        return reply["content"]["data"]["text/plain"]

    assert get_help_text("# patched\nlen", cursor_pos=12, detail_level=1) == "12 1"
    assert "number of items" in get_help_text("len")


def test_completeness_check_skips_transformers_with_side_effects():
    transformed_cells = []

    def record_cell(lines):
        transformed_cells.append(lines)
        return lines

    record_cell.has_side_effects = CellRouter.has_side_effects
    manager = TransformerManager()
    manager.cleanup_transforms.append(record_cell)
    manager.check_complete("x = 1")
    assert transformed_cells == []
    manager.transform_cell("x = 1")
    assert transformed_cells == [["x = 1\n"]]
