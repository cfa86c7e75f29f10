"""Transformers accepts the name "nbdist", and its `Trainer` runs inside the callback's context."""

import pytest
lazy import transformers_training

import nbdist


@pytest.mark.parametrize(
    ("report_to", "error", "status"),
    [("nbdist", ValueError, "failed"), (["nbdist"], KeyboardInterrupt, "interrupted")],
)
def test_exception_ends_the_run(report_to, error, status):
    with pytest.raises(error):
        transformers_training.create_trainer("broken", report_to, error).train()
    run = nbdist.last_run()
    assert (run.name, run.status) == ("broken", status)
    assert run.series("train/loss")[0].tolist() == [1, 2]


def test_evaluate_continues_the_run_of_train():
    trainer = transformers_training.create_trainer("first")
    trainer.train()
    trainer.evaluate()
    [run] = nbdist.runs()
    assert (run.name, run.status) == ("first", "finished")
    transformers_training.assert_history_is_logged(run, trainer.state.log_history)
    run.delete()
    trainer.evaluate()
    [run] = nbdist.runs()
    assert (run.status, run.series("eval/loss")[0].tolist()) == ("finished", [4])


def test_all_includes_nbdist():
    from transformers import TrainingArguments

    assert TrainingArguments(report_to="all").report_to.count("nbdist") == 1


def test_open_run_stays_open_and_keeps_its_name_and_params():
    run = nbdist.start_run("own", params={"seed": "own"})
    trainer = transformers_training.create_trainer("ignored")
    trainer.train()
    assert (nbdist.last_run(), run.name, run.status) == (run, "own", "running")
    assert run.params["seed"] == "own"
    transformers_training.assert_history_is_logged(run, trainer.state.log_history)
