"""Two copies of a run converge, whichever of them changes."""

import pickle
from array import array

from hypothesis import given
from hypothesis import strategies as st

from nbdist.tracking.detached.shared_run import DeferredPoints, SharedRun
from nbdist.tracking.run import LoggerCall, Run


def create_copies():
    original = SharedRun(Run("name", {"lr": 1}), is_mirror=False)
    return original, SharedRun(Run.from_header(original.header), is_mirror=True)


def send_changes(sender, receiver):
    if changes := sender.read_changes():
        receiver.apply_changes(pickle.loads(pickle.dumps(changes)))
    return changes


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(["a", "b", "edit", "send"]))))
def test_each_change_arrives_exactly_once(operations):
    copies = create_copies()
    expected_values, expected_params = {}, {"lr": 1}
    for index, (side, operation) in enumerate(operations):
        run = copies[side].run
        if operation == "send":
            send_changes(copies[side], copies[1 - side])
        elif operation == "edit":
            run.params[f"side{side}"] = expected_params[f"side{side}"] = index
            run.add_source(f"cell({index})")
        else:
            run.append_points((operation, 0), array("d", [index, index, index]))
            expected_values.setdefault(operation, []).append(index)
    for _ in range(2):
        send_changes(*copies)
        send_changes(*reversed(copies))
    for shared_run in copies:
        run = shared_run.run
        assert {name: sorted(run.series(name)[1]) for name in run.metrics} == expected_values
        assert run.params == expected_params
        assert run.source.count("cell") == sum(operation == "edit" for _, operation in operations)
        assert shared_run.read_changes() is None


def test_mirror_follows_the_status_but_cannot_hide_a_failure():
    original, mirror = create_copies()
    original.run.status, mirror.run.status = "failed", "finished"
    send_changes(mirror, original)
    send_changes(original, mirror)
    assert (original.run.status, mirror.run.status) == ("failed", "failed")
    mirror.read_changes()
    original.run.status = "running"  # as when its job is restarted
    send_changes(original, mirror)
    assert (mirror.run.status, mirror.may_have_changes) == ("running", True)


def test_logger_calls_go_only_to_the_writer():
    original, mirror = create_copies()
    calls = [LoggerCall("key", 0, data, "comet") for data in (b"original", b"mirror")]
    original.run.logger_calls.append(calls[0])
    mirror.run.logger_calls.append(calls[1])
    send_changes(original, mirror)
    send_changes(mirror, original)
    assert (list(original.run.logger_calls), list(mirror.run.logger_calls)) == (calls, [])


def test_deferred_points_are_fetched_on_first_use_and_not_echoed():
    original, mirror = create_copies()
    original.run.append_points(("loss", 1), array("d", [0, 1, 2]))
    mirror.run.points = DeferredPoints(mirror.run, lambda: send_changes(original, mirror))
    assert mirror.read_changes() is None
    assert mirror.run.latest("loss") == {1: 2}
    assert mirror.read_changes().delta.points == {}
