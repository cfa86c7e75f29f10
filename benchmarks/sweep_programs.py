"""The programs that `sweeps` compares. Each prints its times in seconds, as a line of JSON.

Ray's interpreter is Python 3.14 and lacks nbdist, so each program imports its own tool. That also
makes the imports part of a cold start.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

RANK_COUNT = 2
TRIAL_SECONDS = 0.5
REPORT_COUNT = 10
STEPS_PER_REPORT = 20

type Times = dict[str, float]


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def list_learning_rates(trial_count: int) -> list[float]:
    return [0.1 / (1 + index) for index in range(trial_count)]


def run_timed_trial(lr: float, report_loss: Callable[[float], object]) -> None:
    """Sleeps to deadlines, so that its own time is `TRIAL_SECONDS` plus its last report."""
    start_time = time.perf_counter()
    for index in range(1, REPORT_COUNT + 1):
        time.sleep(max(0, start_time + TRIAL_SECONDS * index / REPORT_COUNT - time.perf_counter()))
        report_loss(lr / index)


def run_ddp_trial(lr: float, report_loss: Callable[[float], object]) -> float:
    """Trains on the default process group, and returns the last loss."""
    import torch

    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr), torch.randn(256, 64)
    for _ in range(REPORT_COUNT):
        for _ in range(STEPS_PER_REPORT):
            optimizer.zero_grad()
            (loss := (model(inputs) - inputs[:, :1]).square().mean()).backward()
            optimizer.step()
        report_loss(loss.item())
    return loss.item()


def time_nbdist(trial_count: int) -> Times:
    start_time = time.perf_counter()
    import nbdist

    def run_trial(lr: float) -> None:
        run_timed_trial(lr, lambda loss: nbdist.log(loss=loss))

    def run_sweep() -> None:
        sweep = nbdist.run_sweep(
            run_trial, {"lr": list_learning_rates(trial_count)}, cluster=cluster
        )
        assert [run.status for run in sweep.runs] == ["finished"] * trial_count

    with nbdist.Cluster(RANK_COUNT, threads=1) as cluster:
        run_sweep()
        return {"cold": time.perf_counter() - start_time, "warm": time_call(run_sweep)}


def time_nbdist_ddp(trial_count: int) -> Times:
    """Its `own` time is that of the same trials in a loop, within one job."""
    start_time, learning_rates = time.perf_counter(), list_learning_rates(trial_count)
    import nbdist

    def run_trial(lr: float) -> None:
        nbdist.torch.init()
        run_ddp_trial(lr, lambda loss: nbdist.log(loss=loss))

    def run_sweep() -> None:
        sweep = nbdist.run_sweep(
            run_trial, {"lr": learning_rates}, ranks_per_trial=RANK_COUNT, cluster=cluster
        )
        assert [run.status for run in sweep.runs] == ["finished"] * trial_count

    with nbdist.Cluster(RANK_COUNT, threads=1) as cluster:
        run_sweep()
        times = {"cold": time.perf_counter() - start_time, "warm": time_call(run_sweep)}
        cluster.run(run_trial, learning_rates[0])  # which creates the group
        own_times = cluster.run(lambda: time_call(lambda: list(map(run_trial, learning_rates))))
        return times | {"own": max(own_times)}


def start_ray(cpu_count: int = RANK_COUNT) -> None:
    import_module("ray").init(
        address="local",
        num_cpus=cpu_count,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=os.getcwd(),
    )


def run_ray_sweep(trainable: Any, trial_count: int, concurrency: int) -> None:
    tune = import_module("ray.tune")
    results = tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search(list_learning_rates(trial_count))},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=concurrency),
        run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
    ).fit()
    assert (len(results), results.errors) == (trial_count, [])


def time_ray_tune(trial_count: int) -> Times:
    def run_trial(config: dict[str, float]) -> None:
        report = import_module("ray.tune").report
        run_timed_trial(config["lr"], lambda loss: report({"loss": loss}))

    def run_sweep() -> None:
        run_ray_sweep(run_trial, trial_count, concurrency=RANK_COUNT)

    return {"cold": time_call(start_ray) + time_call(run_sweep), "warm": time_call(run_sweep)}


def time_ray_train(trial_count: int) -> Times:
    directory = os.getcwd()

    def run_worker(config: dict[str, float]) -> None:
        report = import_module("ray.train").report
        run_ddp_trial(config["lr"], lambda loss: report({"loss": loss}))

    def run_trial(config: dict[str, float]) -> None:
        train = import_module("ray.train")
        import_module("ray.train.torch").TorchTrainer(
            run_worker,
            train_loop_config=config,
            scaling_config=train.ScalingConfig(num_workers=RANK_COUNT),
            run_config=train.RunConfig(
                storage_path=directory,
                callbacks=[import_module("ray.tune.integration.ray_train").TuneReportCallback()],
            ),
        ).fit()

    start_seconds = time_call(lambda: start_ray(RANK_COUNT + 1))  # one for the trial's driver
    seconds = time_call(lambda: run_ray_sweep(run_trial, trial_count, concurrency=1))
    return {"start": start_seconds, "sweep": seconds}


def time_optuna(trial_count: int) -> Times:
    """Runs under torchrun. Rank 0 holds the study in memory, and broadcasts each setting."""
    import optuna
    import torch.distributed as dist

    dist.init_process_group("gloo")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    learning_rates = list_learning_rates(trial_count)

    def run_trial(trial: optuna.Trial | None) -> float:
        setting = [trial.suggest_categorical("lr", learning_rates) if trial else 0.0]
        dist.broadcast_object_list(setting)
        steps = iter(range(REPORT_COUNT))
        return run_ddp_trial(setting[0], lambda loss: trial and trial.report(loss, next(steps)))

    def run_sweep() -> None:
        if dist.get_rank():
            for _ in learning_rates:
                run_trial(None)
        else:
            sampler = optuna.samplers.GridSampler({"lr": learning_rates})
            optuna.create_study(sampler=sampler).optimize(run_trial, trial_count)

    run_sweep()
    times = {"cold": time.time() - float(os.environ["START_TIME"]), "warm": time_call(run_sweep)}
    rank = dist.get_rank()
    dist.destroy_process_group()
    return {} if rank else times


if __name__ == "__main__":
    if measured_times := globals()[sys.argv[1]](int(sys.argv[2])):
        print(f"\ntimes: {json.dumps(measured_times)}")
