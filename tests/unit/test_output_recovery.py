"""A dead rank's output, from its file through the rank monitor's tail to the supervisor."""

import json
import mmap
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.engine import output_capture
from nbdist.engine.files import RankFiles
from nbdist.engine.output import open_outputs
from nbdist.engine.rank_monitor import read_output_tail
from nbdist.protocol.hosts import RankExit
from nbdist.supervisor.output import OutputTracker


class SimulatedRank:
    """Rank 0's stdout. Its messages stay in `sent_messages` until a test delivers them."""

    def __init__(self, directory):
        self.readers = open_outputs(RankFiles(directory, 0))
        self.path = Path(self.readers["stdout"].name)
        self.sent_messages = []
        self._file = output_capture._OutputFile(
            "stdout", self.readers["stdout"], self.sent_messages.append
        )

    def write_bytes(self, data, *, send):
        with self.path.open("ab") as file:
            file.write(data)
        if send:
            self._file.send_new_text()

    def collect_output(self, tracker, delivered_count):
        """Kills the rank after `delivered_count` messages. The others arrive after the death."""
        tails = list(map(read_output_tail, self.readers.values()))
        for reader in self.readers.values():
            reader.close()
        rank_exit = RankExit.from_fields(*json.loads(json.dumps(RankExit(1, tails))))
        shown = [tracker.filter_output(0, m, False) for m in self.sent_messages[:delivered_count]]
        recovered = tracker.recover_output(0, rank_exit)
        shown += recovered.messages
        shown += [tracker.filter_output(0, m, False) for m in self.sent_messages[delivered_count:]]
        return "".join(message.text for message in shown if message) + recovered.error_text


@given(
    text=st.text("aé€\n", max_size=6),
    repeat_count=st.sampled_from([1, 2000]),
    send_offsets=st.lists(st.integers(0, 20) | st.integers(0, 20_000), max_size=4).map(sorted),
    delivered_count=st.integers(0, 4),
)
def test_every_character_is_shown_exactly_once(text, repeat_count, send_offsets, delivered_count):
    data = text.encode() * repeat_count
    with tempfile.TemporaryDirectory() as name:
        rank = SimulatedRank(Path(name))
        for start, stop in zip([0, *send_offsets], [*send_offsets, None], strict=True):
            rank.write_bytes(data[start:stop], send=stop is not None)
        assert rank.collect_output(OutputTracker(Path(name)), delivered_count) == data.decode()


@pytest.mark.parametrize("delivered_count", [0, 1, 2])
def test_offsets_survive_release_of_sent_bytes(tmp_path, monkeypatch, delivered_count):
    monkeypatch.setattr(output_capture, "_RETAINED_BYTES", mmap.PAGESIZE)
    rank, page = SimulatedRank(tmp_path), "x" * mmap.PAGESIZE
    rank.write_bytes(page.encode() * 3, send=True)
    rank.write_bytes(b"ab", send=True)
    rank.write_bytes(b"c", send=False)
    assert rank.path.stat().st_blocks * 512 == 2 * mmap.PAGESIZE
    start = page * 2 if delivered_count else f"({2 * mmap.PAGESIZE} bytes of stdout were lost)\n"
    assert rank.collect_output(OutputTracker(tmp_path), delivered_count) == f"{start}{page}abc"


@pytest.mark.parametrize("send", [False, True])
def test_offsets_survive_truncation_by_shell_redirect(tmp_path, send):
    rank = SimulatedRank(tmp_path)
    rank.write_bytes(b"0123456789", send=True)
    rank.path.write_bytes(b"")
    rank.write_bytes(b"abc", send=send)
    assert rank.collect_output(OutputTracker(tmp_path), 2) == "0123456789abc"


@pytest.mark.parametrize("text", ["abc", "longer"])
def test_truncation_is_detected_without_a_smaller_size(tmp_path, text):
    rank = SimulatedRank(tmp_path)
    rank.write_bytes(b"012", send=True)
    rank.path.write_bytes(b"")
    rank.write_bytes(text.encode(), send=True)
    assert rank.collect_output(OutputTracker(tmp_path), 2) == f"012{text}"


def test_remote_rank_reports_how_much_precedes_its_tail(tmp_path):
    rank = SimulatedRank(tmp_path)
    rank.write_bytes(b"x" * 4100, send=False)
    shown = rank.collect_output(OutputTracker(tmp_path / "kernel-host"), 0)
    assert shown == "(100 bytes of stdout were lost)\n" + "x" * 4000
