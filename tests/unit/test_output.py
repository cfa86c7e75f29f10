"""Deduplication, progress bars and truncation of the ranks' text, without a kernel."""

import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import split_lines_by_rank
from tqdm import tqdm

from nbdist.display.output.limiter import OutputLimiter
from nbdist.display.output.terminal import TerminalObserver
from nbdist.display.output.terminal_emulator import TerminalEmulator


@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.text("ab\n", min_size=1),
            st.sampled_from([1, 1, 400]),
            st.booleans(),
        )
    )
)
def test_rank_lines_survive_chunking_and_deduplication(capsys, monkeypatch, chunks):
    monkeypatch.setattr("nbdist.display.output.observer._LIVE_ROW_DELAY_SECONDS", 1e9)
    observer = TerminalObserver(False, range(3))
    for rank, text, repeat_count, should_tick in chunks:
        observer.on_text(rank, "stdout", text * repeat_count)
        if should_tick:
            observer.on_tick()
    observer.close()
    lines_by_rank = split_lines_by_rank(capsys.readouterr().out)
    for rank in range(3):
        written = "".join(
            text * repeat_count for source, text, repeat_count, _ in chunks if source == rank
        )
        assert lines_by_rank.get(rank, []) == written.splitlines()


def test_equal_lines_are_merged_around_differing_lines(capsys, monkeypatch):
    monkeypatch.setattr("nbdist.display.output.deduplication._MERGE_TIMEOUT_SECONDS", 1e9)
    observer = TerminalObserver(False, range(4))
    for rank in 3, 1, 2, 0:
        rank_output = "only here\n" * (rank == 1) + f"odd: {rank % 2}\n"
        observer.on_text(rank, "stdout", f"ready\n{rank_output}done\n")
        observer.on_tick()
    observer.close()
    assert capsys.readouterr().out.splitlines() == [
        "[0-3] ready",
        "[0,2] odd: 0",
        "[1] only here",
        "[1,3] odd: 1",
        "[0-3] done",
    ]


@pytest.mark.parametrize(
    ("chunks", "expected_lines", "expected_rows"),
    [
        (["a\r", "\nb\r\n"], ["a", "b"], []),
        (["1%\r", "2%\r", "\n"], [], ["2%"]),
        (["\rlong text\rshort"], [], ["shorttext"]),
        (["\rlong text\r\x1b[Kshort\n", "after\n"], ["after"], ["short"]),
        (["a\rb\nc\n"], ["b", "c"], []),
        (["\rbar", "\r\x1b[2Kfirst\nsecond\nbar\rnew"], ["first", "second"], ["new"]),
    ],
)
def test_emulator_applies_control_sequences(chunks, expected_lines, expected_rows):
    emulator = TerminalEmulator()
    assert [line for chunk in chunks for line in emulator.feed_text(chunk)] == expected_lines
    assert emulator.live_rows == expected_rows


def test_nested_progress_bars_have_one_row_each():
    file, emulator, row_names = io.StringIO(), TerminalEmulator(), set()
    options = {"file": file, "mininterval": 0, "bar_format": "{desc} {n}"}
    for _ in tqdm(range(3), "outer", **options):
        for _ in tqdm(range(2), "middle", leave=False, **options):
            for _ in tqdm(range(2), "inner", leave=False, **options):
                assert emulator.feed_text(file.getvalue()) == []
                file.truncate(file.seek(0))
                row_names.add(tuple(row.split()[0] for row in emulator.live_rows))
    emulator.feed_text(file.getvalue())
    assert row_names == {("outer", "middle", "inner")}
    assert [row.strip() for row in emulator.live_rows if row.strip()] == ["outer 3"]


@pytest.mark.parametrize("line", ["short", "long" * 100_000], ids=len)
def test_excess_output_is_truncated_and_logged_in_full(line):
    limiter, line_count = OutputLimiter(), 5_000_000 // len(line) // 10 + 5
    head = limiter.limit_lines("[0] ", [line] * line_count + ["last of 0"]) + limiter.limit_lines(
        "[1] ", [line] * line_count
    )
    tail = limiter.format_tail()
    limiter.close()
    assert len(head + tail) < 350_000
    assert "[0] last of 0" in tail
    log = Path(tail.partition("\n")[0].partition("All output is in ")[2]).read_text()
    assert split_lines_by_rank(log) == {
        0: [line] * line_count + ["last of 0"],
        1: [line] * line_count,
    }


def test_truncation_notice_reports_unwritable_log():
    Path(".nbdist").touch()  # a file, so the log directory cannot be created
    limiter = OutputLimiter()
    limiter.limit_lines("[0] ", ["x"] * 5000)
    assert "3,800 lines are not shown. They could not be saved" in limiter.format_tail()
