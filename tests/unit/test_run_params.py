"""A run's parameters: their conversion, their edits, and the cost of leaving them unchanged."""

import argparse
import dataclasses
import enum
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nbdist
from nbdist.tracking import redaction, store
from nbdist.tracking.agreement import require_equal_arguments
from nbdist.tracking.collector import RunCollector
from nbdist.tracking.deltas import RunCursor, apply_delta
from nbdist.tracking.params import ParamReader, compute_fingerprint, normalize_params
from nbdist.tracking.params_json import decode_params, encode_params
from nbdist.tracking.run import Run

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=3),
    st.sampled_from(["1", "None", "__tuple__", "__dict__", "\ud800"]),
)
KEYS = SCALARS | st.tuples(SCALARS) | st.frozensets(st.integers(), max_size=2)
VALUES = st.recursive(
    KEYS | st.sets(KEYS, max_size=2),
    lambda values: st.lists(values) | st.tuples(values) | st.dictionaries(KEYS, values),
    max_leaves=8,
)


@dataclasses.dataclass(slots=True)
class Optimizer:
    lr: float = 0.5


class Level(enum.IntEnum):
    HIGH = 2


class Config:
    width = 8

    def __init__(self):
        self.depth = 2


def load_stored_params(run):
    return store.load_run(store.get_run_path(run.id)).params


def create_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_builtin_params_round_trip(params):
    copy = decode_params(json.loads(json.dumps(encode_params(normalize_params(params)))))
    assert describe_exactly(copy) == describe_exactly(params)


def describe_exactly(value):
    if isinstance(value, dict):
        return list(map(describe_exactly, value.items()))
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, map(describe_exactly, value)))
    if isinstance(value, list | tuple):
        return type(value), list(map(describe_exactly, value))
    return repr(value)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"x": {1: "a", "1": "b", (1, 2): {3}}}, {"x": {1: "a", "1": "b", (1, 2): {3}}}),
        ({Path("a"): 1, "a": 2}, {"a (2)": 1, "a": 2}),
        ({np.int8(1): np.float32(0.5), "n": np.nan}, {1: 0.5, "n": math.nan}),
        ({"x": np.datetime64("2020-01-02", "ns")}, {"x": "2020-01-02T00:00:00.000000000"}),
        ({"x": np.longdouble(0.5), "y": Level.HIGH}, {"x": "0.5", "y": 2}),
        ({"x": Optimizer(), "y": argparse.Namespace(a=1)}, {"x": {"lr": 0.5}, "y": {"a": 1}}),
        ({"x": create_nested_list}, {"x": "<function create_nested_list>"}),
        ({"x": torch.tensor(0.5), "y": torch.arange(2)}, {"x": 0.5, "y": [0, 1]}),
        (Optimizer(), {"lr": 0.5}),
        (Config(), {"width": 8, "depth": 2}),
    ],
)
def test_params_are_stored_as_given(params, expected):
    run = nbdist.start_run(params=params)
    nbdist.end_run()
    assert repr(load_stored_params(run)) == repr(run.params) == repr(expected)


def test_cyclic_or_deep_params_are_refused_and_open_run_continues():
    run, cyclic = nbdist.start_run(), []
    cyclic.append({"self": cyclic})
    for value, message in (cyclic, "contains itself"), (create_nested_list(5000), "100 levels"):
        with pytest.raises(ValueError, match=rf"params\['x'\] cannot be recorded: .*{message}"):
            nbdist.start_run(params={"x": value})
    assert run.status == "running"


def test_refused_edit_loses_nothing_else(capsys):
    run = nbdist.start_run(params={"x": 1})
    run.params.update(x=run.params, y=2)
    nbdist.log(loss=0.5)
    nbdist.end_run()
    stored = store.load_run(store.get_run_path(run.id))
    assert (stored.params, stored.latest("loss")) == ({"x": 1, "y": 2}, {0: 0.5})
    assert capsys.readouterr().err.count("params['x'] cannot be recorded") == 1


def test_every_edit_reaches_another_copy():
    run = Run(params={"a": {"b": [1]}, "n": 1})
    cursor, copy = RunCursor(run), Run.from_header(run.copy_header())
    alias, array, optimizer = [], np.zeros(2), Optimizer()
    for edit_params in [
        lambda: run.params["a"]["b"].append(2),
        lambda: run.params["a"]["b"].reverse(),
        lambda: run.params["a"].update(c=run.params["a"].pop("b")),
        lambda: run.params.update(n=True),
        lambda: run.params.update(alias=alias, array=array, optimizer=optimizer),
        lambda: alias.append(math.nan),
        lambda: array.fill(3),
        lambda: setattr(optimizer, "lr", 0.25),
        lambda: run.params.pop("a"),
        lambda: setattr(run, "params", {"new": 1}),
    ]:
        edit_params()
        apply_delta(copy, pickle.loads(pickle.dumps(cursor.read_delta())))
        assert repr(copy.copy_header().params) == repr(normalize_params(run.params))
        assert cursor.read_delta() is None


def test_unchanged_params_are_neither_converted_nor_sent(monkeypatch):
    run = nbdist.start_run(params={"files": [f"image-{index}.jpg" for index in range(1000)]})
    assert len(run.params["files"]) == 1000
    cursor, collector = RunCursor(run), RunCollector()
    snapshot = cursor.read_delta().header.params
    collector.begin_job(collector.create_job_runs(2, [0], None)[0], [0])
    monkeypatch.setattr(ParamReader, "read_params", None)
    nbdist.log(loss=1.0)
    assert len(pickle.dumps(cursor.read_delta())) < 1000
    assert len(pickle.dumps(collector.create_job_runs(2, [0], None)[1])) < 2000
    assert collector.create_job_runs(2, [0, 1], None)[1].params == snapshot
    assert (run.copy_header().params is snapshot, run.param_state.error) == (True, "")
    collector.finish_started_runs()


def test_edit_redacts_only_what_is_new(monkeypatch):
    monkeypatch.setattr(redaction, "known_api_keys", set())
    run = Run(params={"data": {"arguments": ["an-old-item", "--password"]}, "note": "x9y8z7w6v5"})
    run.copy_header()
    texts = []
    monkeypatch.setattr(redaction, "find_formatted_secrets", lambda text: texts.append(text) or ())
    run.params["data"]["arguments"].append("a1b2c3d4e5")
    assert run.copy_header().params["data"]["arguments"][1:] == ["--password", "<hidden>"]
    assert "an-old-item" not in texts
    redaction.known_api_keys.add("x9y8z7w6v5")
    assert b"x9y8z7w6v5" not in compute_fingerprint(run.copy_header().params)


def test_equal_or_omitted_arguments_agree():
    first = {"name": "a", "params": {"x": [float("nan")], "y": (float("nan"),)}, "comet": {}}
    second = {"params": {"y": (float("nan"),), "x": [float("nan")]}}
    require_equal_arguments({0: first, 1: second, 2: {}})
    with pytest.raises(nbdist.MismatchError, match="comet is missing on rank 0"):
        require_equal_arguments({0: second, 1: {"comet": {}}})


def test_log_refuses_duplicate_name_and_records_masked_value_as_nan():
    run = nbdist.start_run()
    with pytest.raises(TypeError, match="metric 'x' twice"):
        nbdist.log({"x": 1.0}, x=2.0)
    nbdist.log(x=np.ma.masked_invalid([np.nan]).mean())
    np.testing.assert_array_equal(run.series("x")[1], [np.nan])
