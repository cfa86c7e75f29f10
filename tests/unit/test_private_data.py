"""What is hashed, unpickled and hidden on the way between processes."""

import os
import pickle
from array import array

import numpy as np
import pytest

from nbdist import NbdistError
from nbdist.collectives.transports.mpi.arguments import build_signature
from nbdist.comet.options import parse_comet_options
from nbdist.tracking import redaction
from nbdist.tracking.activity import Activity
from nbdist.tracking.deltas import RunCursor
from nbdist.tracking.redaction import HIDDEN, redact, redact_value
from nbdist.tracking.run import LoggerCall, Run
from nbdist.tracking.script.merger import RankMessage, RunUpdate
from nbdist.tracking.script.torchrun import unpickle_record

SECRET = "Zq7Lm2Xv9Rt4Kp8Wn3Yb6Hc1Df5Gj0Sa"


@pytest.fixture(autouse=True)
def isolate_known_keys(monkeypatch):
    monkeypatch.setattr(redaction, "known_api_keys", set())


def test_uint8_is_hashed_except_in_reductions():
    calls = "allreduce sum", "reduce_scatter max", "broadcast 0", "allgather", "alltoall"
    signatures = [build_signature(call, np.zeros(2, np.uint8)) for call in calls]
    assert [signature.may_hold_pickle for signature in signatures] == [False] * 2 + [True] * 3


def test_records_survive_torchrun_store():
    params = {"values": [1j, b"a", {1}, frozenset([2]), (None, True), np.float32(0.5)]}
    run = Run(params=params, logger_options={"comet": parse_comet_options(True)})
    run.append_points(("x", 0), array("d", [0, 1, 2]))
    run.logger_calls.append(LoggerCall("key", 0, b"call", "comet"))
    assert unpickle_record(pickle.dumps(run)).copy_header() == run.copy_header()
    message = RankMessage(0, [RunUpdate(RunCursor(run).read_delta(), Activity(), "")], None)
    assert unpickle_record(pickle.dumps(message)) == message


def test_torchrun_store_cannot_name_other_functions():
    with pytest.raises(NbdistError, match=r"refers to posix\.getpid"):
        unpickle_record(pickle.dumps(os.getpid))


def test_script_does_not_send_comet_api_key(monkeypatch):
    monkeypatch.setenv("COMET_API_KEY", SECRET)
    assert SECRET.encode() not in pickle.dumps(parse_comet_options(True))


@pytest.mark.parametrize(
    "template",
    [
        "!wandb login §",
        "!wandb login --relogin §",
        "!ngrok config add-authtoken §",
        "ngrok.set_auth_token('§')",
        "HfFolder.save_token('§')",
        "HF_TOKEN_WRITE = '§'",
        "api_key_prod = '§'",
    ],
)
def test_secret_in_setup_cell_is_hidden(template):
    assert redact(template.replace("§", SECRET)) == template.replace("§", HIDDEN)


def test_hyperparameters_that_resemble_secrets_are_kept():
    params = {"num_secrets": 3, "use_password": 0, "loss_per_token": "cross_entropy"}
    params |= {"class_token": "learnable_v2", "command": "wandb login $WANDB_API_KEY"}
    assert redact_value(params) == params
