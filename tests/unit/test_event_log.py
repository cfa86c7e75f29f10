"""The bounded log from which a client of a detached cluster catches up."""

import pickle

from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.service import (
    DisplayPublished,
    NoticePosted,
    RankFinished,
    RunUpdated,
    TextWritten,
)
from nbdist.service.event_log import EventLog


def create_bar(bar_id, text, is_closed=False):
    content = {"id": bar_id, "text": text, "is_closed": is_closed}
    return DisplayPublished("job", 0, PROGRESS_BAR_TYPE, content)


def create_text(text):
    return TextWritten("job", 0, "stdout", text)


def replay_events(events, max_size=20_000):
    log = EventLog(max_size)
    for event in events:
        log.add_event(event)
    return log.list_events()


def test_long_output_keeps_both_ends_open_bars_and_other_events():
    lines = [create_text(f"line {index}\n") for index in range(20_000)]
    required = [create_bar(1, "epoch 3/9"), RunUpdated("job", "run"), RankFinished("job", 1)]
    events = replay_events([*lines[:5000], *required, *lines[5000:]])
    assert len(pickle.dumps(events)) < 20_000
    assert all(event in events for event in required)

    [notice] = [event for event in events if isinstance(event, NoticePosted)]
    index = events.index(notice)
    head, tail = (
        [event for event in part if isinstance(event, TextWritten)]
        for part in (events[:index], events[index:])
    )
    assert min(len(head), len(tail)) > 10
    assert (head, tail) == (lines[: len(head)], lines[-len(tail) :])
    assert f"{sum(len(line.text) for line in lines[len(head) : -len(tail)]):,}" in notice.text


def test_updates_replace_earlier_ones_until_a_bar_closes():
    def create_update(text):
        content = {"data": {"text/plain": text}, "transient": {"display_id": "d"}}
        return DisplayPublished("job", 0, "update_display_data", content)

    steps = [
        [create_bar(1, f"{i}%"), create_update(str(i)), RunUpdated("job", "r")] for i in range(999)
    ]
    ending = [create_text("a"), create_bar(1, "done", is_closed=True), create_bar(1, "another")]
    events = replay_events([*(event for step in steps for event in step), *ending])
    assert events == [*steps[-1], *ending]


def test_closed_bars_and_large_displays_are_dropped():
    bars = [create_bar(i, "x", is_closed) for i in range(5000) for is_closed in (False, True)]
    image = DisplayPublished("job", 0, "display_data", {"data": {"image/png": "x" * 50_000}})
    assert len(replay_events(bars)) < 100
    assert replay_events([image, create_text("a"), image])[-1] is image
    assert len(replay_events([image] * 100)) == 2
