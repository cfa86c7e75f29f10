"""A tiny Transformers training that reports to nbdist, for tests on ranks and in scripts."""

import transformers

SECRET = "hf_" + "aB3" * 12


class FailingCallback(transformers.TrainerCallback):
    def __init__(self, error):
        self.error = error

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and args.process_index == args.world_size - 1:
            raise self.error


def create_trainer(run_name, report_to="nbdist", error=None):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 8}
    config = transformers.BertConfig(
        num_hidden_layers=1, num_attention_heads=1, api_key=SECRET, **sizes
    )
    arguments = transformers.TrainingArguments(
        report_to=report_to,
        run_name=run_name,
        hub_token=SECRET,
        max_steps=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        per_device_train_batch_size=2,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    data = [{"input_ids": [index, 1], "labels": index % 2} for index in range(8)]
    return transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"accuracy": 0.5, "report": "text", "counts": [1, 2]},
        callbacks=[FailingCallback(error)] if error else [],
    )


def assert_history_is_logged(run, history):
    """`history` is the trainer's own record, `state.log_history`."""
    for name, key in ("train/loss", "loss"), ("eval/loss", "eval_loss"):
        expected = [(entry["step"], entry[key]) for entry in history if key in entry]
        assert expected
        assert list(zip(*run.series(name), strict=True)) == expected
    assert (run.params["hidden_size"], run.params["max_steps"]) == (4, 4)
    assert SECRET not in repr(run.params)
