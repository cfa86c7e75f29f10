"""The quick test of torch in trials. `test_own_world_torch.py` has the libraries and failures."""

lazy from own_world_training import Training

import nbdist


def test_trials_and_the_notebook_train_their_own_models(three_rank_cluster):
    def fit_model(kind):
        Training(kind).train_epochs()

    cluster = three_rank_cluster
    cluster.execute("import own_world_training, nbdist.torch; nbdist.torch.init()")
    cluster.execute("training = own_world_training.Training('ddp')")
    try:
        space = {"kind": ["optimizer", "ddp"]}
        options = {"ranks_per_trial": 2, "cluster": cluster.options(ranks=[1, 2])}
        sweep = nbdist.run_sweep(fit_model, space, **options)
        assert [(run.status, run.traceback) for run in sweep.runs] == [("finished", "")] * 2
        cluster.execute("training.train_epochs()")
    finally:
        cluster.execute("del training; own_world_training.dist.destroy_process_group()")
