"""What nbdist.compat.comet assumes about the SDK."""

from support import run_script


def test_every_experiment_passes_through_wrapped_constructor():
    result = run_script("""
        from nbdist.compat.comet import call_after_experiment_creation
        keys = []
        call_after_experiment_creation(lambda experiment: keys.append(experiment.get_key()))
        import comet_ml
        assert issubclass(comet_ml.Experiment, comet_ml.CometExperiment)
        print(keys == [] and [comet_ml.start(online=False).get_key()] == keys)
    """)
    assert result.stdout.split() == ["True"], result.stderr
