"""The private names in `nbdist.compat.torch_profiler`."""

import threading

import torch

from nbdist.compat.torch_profiler import begin_async_event, call_on_profiler_change, record_event


def test_profiler_changes_and_events_are_seen():
    states = []
    call_on_profiler_change(states.append)
    with torch.autograd.profiler.profile() as profiler:
        assert states == [False, True]
        thread = threading.Thread(target=begin_async_event("asynchronous"))
        thread.start()
        thread.join()
        with record_event("synchronous"):
            pass
    assert not states[-1]
    events = {event.name: event for event in profiler.function_events}
    assert events["asynchronous"].time_range.end <= events["synchronous"].time_range.start
