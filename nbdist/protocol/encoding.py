"""Encodes the messages of `jobs`, so that one that cannot be unpickled still ends its job."""

import pickle
from typing import Any

from nbdist.errors import Failure

from .jobs import JobRequest, JobResult

_JOB_ID_BYTES = 8


def encode_message(message: object) -> bytes:
    """Returns a pickle, followed by the id of the job that waits for `message`, or 0."""
    job_id = message.job_id if isinstance(message, JobRequest | JobResult) else 0
    return pickle.dumps(message) + job_id.to_bytes(_JOB_ID_BYTES)


def decode_message(buffer: Any) -> Any:
    """Returns a failed `JobResult` for a `JobRequest` or `JobResult` that cannot be unpickled."""
    try:
        return pickle.loads(buffer)
    except Exception as error:
        if not (job_id := int.from_bytes(memoryview(buffer)[-_JOB_ID_BYTES:])):
            raise
        text = f"the job's request or result could not be unpickled: {error!r}"
        return JobResult(job_id, failure=Failure("NbdistError", text, text))
