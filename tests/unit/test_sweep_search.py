"""A sweep's space, search and objective, without ranks."""

import itertools
import math
import pickle
import subprocess
import sys
from array import array

import numpy as np
import optuna
import pytest

from nbdist import NbdistError, Run, Uniform
from nbdist.sweeps.parameters import check_function_parameters
from nbdist.sweeps.search import create_search
from nbdist.tracking.objective import BestSettingTracker, Objective

INTERVAL = {"x": Uniform(0.0, 1.0)}


def create_run(value, params=None, status="finished"):
    run = Run()
    run.params, run.status = params or {}, status
    run.points["loss", 0] = array("d", [0, 0, value])
    return run


def run_trials(search, numbers=None, compute_loss=lambda params: params["x"]):
    runs = {}
    for number in numbers or range(search.trial_count):
        params = search.propose_params(number)
        runs[number] = create_run(compute_loss(params), params)
        search.record_trial(number, runs[number])
    search.close()
    return runs


def list_values(runs, name="x"):
    return [run.params[name] for run in runs.values()]


def test_lists_make_grid_of_own_objects():
    functions = [lambda: 1, lambda: 2]
    search = create_search({"x": np.array([1, 2]), "n": range(2), "f": functions, "text": "ab"})
    choices, search = search.get_choices(), pickle.loads(pickle.dumps(search))
    runs = run_trials(search)
    assert [
        tuple(choices[name][search.get_choice_indices(n)[name]] for name in choices) for n in runs
    ] == list(itertools.product([1, 2], [0, 1], functions, ["ab"]))
    assert len(set(list_values(runs, "f"))) == 2


def test_grid_needs_no_optuna_and_search_names_extra():
    code = """
import sys
sys.modules["optuna"] = None
from nbdist.sweeps.search import create_search
assert create_search({"x": [1, 2]}, minimize="loss").propose_params(1) == {"x": 2}
create_search({"x": [1, 2]}, minimize="loss", prune=True)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'nbdist[optuna]'" in result.stderr


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "space is empty"),
        ({"x": []}, {}, "is empty"),
        ({"x": {1, 2}}, {}, "is a set"),
        ({1: [1]}, {}, "got the key 1"),
        ({"x": {"y": Uniform(1, 2)}}, {}, "a key of its own"),
        ({"x": itertools.count()}, {}, "over 100,000 values"),
        ({"x": range(400), "y": range(400)}, {}, "160,000 settings"),
        (INTERVAL, {}, "needs trial_count"),
        ({"x": [1]}, {"repeat_count": 0}, ">= 1"),
        ({"x": [1]}, {"minimize": "a", "maximize": "b"}, "not both"),
        ({"x": [1]}, {"prune": True}, "needs a metric"),
    ],
)
def test_invalid_arguments_are_rejected(space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_search(space, **options)


def test_invalid_bounds_are_rejected():
    for low, high, log in (2, 1, False), (0.0, 1, True), (0, math.inf, False):
        with pytest.raises(ValueError, match="Uniform"):
            Uniform(low, high, log=log)


def test_function_parameters_are_checked():
    check_function_parameters(lambda width, depth=1, **_: 0, ["width", "other"])
    with pytest.raises(TypeError, match="Did you mean 'width'"):
        check_function_parameters(lambda width: 0, ["Widht"])
    with pytest.raises(TypeError, match="requires the parameter 'depth'"):
        check_function_parameters(lambda width, depth: 0, ["width"])


@pytest.mark.parametrize("options", [{}, {"minimize": "loss"}])
def test_part_of_grid_has_distinct_settings(options):
    runs = run_trials(create_search({"x": range(20)}, trial_count=18, **options))
    assert len(set(list_values(runs))) == 18


def test_trial_count_is_limited_to_grid():
    search = create_search({"x": [3, 1, 2]}, trial_count=40, minimize="loss")
    assert list_values(run_trials(search)) == [3, 1, 2]


@pytest.mark.slow
def test_search_is_seeded_and_converges():
    def draw_values(seed, count):
        search = create_search(
            {"x": Uniform(1, 1000, integer=True)}, trial_count=count, maximize="loss", seed=seed
        )
        return list_values(run_trials(search))

    values = draw_values(1, 110)
    assert values == draw_values(1, 110)
    assert values[:5] != draw_values(2, 5)
    assert {type(value) for value in values} == {int}
    assert np.median(values[50:]) > 750


def test_study_gets_mean_of_repeats_once():
    def create_study():
        return optuna.create_study(
            storage=storage,
            study_name="a",
            sampler=optuna.samplers.TPESampler(seed=0),
            load_if_exists=True,
        )

    storage = optuna.storages.InMemoryStorage()
    options = {"trial_count": 3, "repeat_count": 2, "minimize": "loss"}
    losses = itertools.count()
    search = create_search(INTERVAL, study=create_study(), **options)
    runs = run_trials(search, range(3), lambda _: next(losses))
    search = create_search(INTERVAL, study=(study := create_study()), **options)
    search.replay_trials(runs)
    runs |= run_trials(search, range(3, 6), lambda _: next(losses))
    values = list_values(runs)
    assert values[::2] == values[1::2]
    assert len(set(values)) == 3
    assert [(t.params["x"], t.value) for t in study.trials if t.value] == list(
        zip(values[::2], [0.5, 2.5, 4.5], strict=True)
    )


def test_resumed_search_draws_new_settings():
    runs = run_trials(create_search(INTERVAL, trial_count=3, minimize="loss"))
    search = create_search(INTERVAL, trial_count=6, minimize="loss")
    search.replay_trials(runs)
    assert len(set(list_values(runs | run_trials(search, range(3, 6))))) == 6


def test_resumed_grid_may_grow_but_not_shrink():
    runs = run_trials(create_search({"x": [1, 2], "y": [1, 2]}))
    search = create_search({"x": [1, 2], "y": [1, 2, 3]})
    search.replay_trials(runs)
    new_runs = run_trials(search, [4, 5])
    assert sorted(tuple(run.params.values()) for run in new_runs.values()) == [(1, 3), (2, 3)]
    with pytest.raises(ValueError, match="trial 1 is outside"):
        create_search({"x": [1, 2], "y": [1, 3]}).check_trials(runs)


def test_unsuitable_study_is_rejected():
    options = {"trial_count": 1, "study": optuna.create_study()}
    with pytest.raises(ValueError, match="direction='maximize'"):
        create_search(INTERVAL, maximize="loss", **options)
    with pytest.raises(ValueError, match="needs storage"):
        create_search(INTERVAL, minimize="loss", is_detached=True, **options)


def test_changed_list_needs_new_study():
    runs = run_trials(
        create_search({"x": [1, 2]}, minimize="loss", study=(study := optuna.create_study()))
    )
    with pytest.raises(ValueError, match=r"has 'x' as .* Pass a new study"):
        create_search({"x": [1, 2, 3]}, minimize="loss", study=study)
    search = create_search(
        {"x": [1, 2, 3]}, minimize="loss", study=(study := optuna.create_study())
    )
    search.replay_trials(runs)
    run_trials(search, [2])
    assert [trial.value for trial in study.trials] == [1, 2, 3]


def test_resume_ends_only_own_abandoned_trials():
    study = optuna.create_study()
    for sweep_id in "killed", "other", "killed":
        search = create_search(INTERVAL, trial_count=2, minimize="loss", study=study)
        search.sweep_id = sweep_id
        search.propose_params(0)
    assert [trial.state.name for trial in study.trials] == ["FAIL", "RUNNING", "RUNNING"]


def test_pruned_setting_ends_its_other_repeats():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
    search = create_search({"x": [1, 2]}, minimize="loss", prune=True, repeat_count=2, study=study)
    search.propose_params(3)
    verdicts = [search.should_prune(n, 0, value) for n, value in enumerate([2, 0, 0, 2])]
    assert verdicts == [True, True, False, False]


def test_misspelt_metric_names_logged_ones():
    with pytest.raises(NbdistError, match=r"It logged: loss\. Did you mean 'loss'"):
        run_trials(create_search({"x": [1]}, minimize="los"))


def test_best_setting_has_best_mean_of_finished_repeats():
    runs = [create_run(value) for value in [math.nan, 0, 0, 9, 4, 3, 0, 0, 0, 0, 0]]
    runs[7].status, runs[9].status = "pruned", "failed"
    for is_minimized, expected in (True, [runs[5], runs[4]]), (False, [runs[3], runs[2]]):
        tracker = BestSettingTracker(Objective("loss", is_minimized), 2)
        for number, run in enumerate(runs):
            tracker.add_trial(number, run)
        assert tracker.best_runs == expected
