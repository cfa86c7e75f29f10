import optuna
import pytest

from nbdist.compat.optuna import allow_study_stop, has_persistent_storage


def test_exhausted_sampler_does_not_raise():
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1]}))
    trial = study.ask({"x": optuna.distributions.CategoricalDistribution([1])})
    with allow_study_stop(study):
        study.tell(trial, 0)
    assert not has_persistent_storage(study)


@pytest.mark.slow
def test_only_database_file_is_persistent(tmp_path):
    assert has_persistent_storage(optuna.create_study(storage=f"sqlite:///{tmp_path}/a.db"))
    assert not has_persistent_storage(optuna.create_study(storage="sqlite:///:memory:"))
