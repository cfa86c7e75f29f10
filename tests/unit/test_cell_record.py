"""The record of a cell's outputs, against nbclient's handling of the same messages."""

import nbformat
import pytest
from nbclient import NotebookClient

from nbdist.display.reload.record import MAX_CHARACTERS, CellRecord

REQUEST = {"header": {"msg_id": "request", "session": "page"}, "metadata": {"cellId": "cell"}}


def create_display(text, display_id=None):
    transient = {"display_id": display_id} if display_id else {}
    return {"data": {"text/plain": text}, "metadata": {}, "transient": transient}


def test_record_matches_nbclient():
    messages = [
        ("display_data", create_display("cleared")),
        ("clear_output", {"wait": True}),
        ("stream", {"name": "stdout", "text": "a\n"}),
        ("display_data", create_display("old", "id")),
        ("display_data", create_display("constant")),
        ("update_display_data", create_display("new", "id")),
        ("update_display_data", create_display("ignored")),
        ("stream", {"name": "stderr", "text": "b\n"}),
        ("error", {"ename": "E", "evalue": "v", "traceback": ["first", "second"]}),
        ("clear_output", {"wait": True}),
    ]
    cell = nbformat.v4.new_code_cell()
    client, record = NotebookClient(nbformat.v4.new_notebook(cells=[cell])), CellRecord(REQUEST, 1)
    client.clear_before_next_output = False
    for message_type, content in messages:
        header = {"msg_type": message_type, "msg_id": "request"}
        message = {"header": header, "parent_header": header, "content": content, **header}
        client.process_message(message, client.nb.cells[0], 0)
        if message_type == "update_display_data":
            record.update_display(content)
        else:
            record.apply_message(message_type, content)
    for output in record.outputs:
        output.pop("transient", None)
    assert record.outputs == client.nb.cells[0].outputs
    assert record.failure == "first\nsecond"


@pytest.mark.parametrize(
    ("message_type", "content", "message_count"),
    [
        ("stream", {"name": "stdout", "text": "x" * 500_000}, 100),
        ("display_data", create_display("x" * 500_000), 100),
        ("display_data", create_display(""), 12_000),
    ],
    ids=["text", "large displays", "many displays"],
)
def test_record_is_bounded(message_type, content, message_count):
    record = CellRecord(REQUEST, 1)
    for _ in range(message_count):
        record.apply_message(message_type, content)
    assert len(record.outputs) <= 5000
    assert len(str(record.outputs)) < 1.05 * MAX_CHARACTERS
    assert "too large to keep" in record.outputs[0]["text"]
