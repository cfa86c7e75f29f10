"""Authenticates what arrives over MPI with the cluster's key, before anything unpickles it.

Every object that nbdist gives MPI, such as a message's header, is a pickle with a MAC. All other
pickles, including those of pushes and of torch's object collectives, travel in uint8 arrays, and
the header of a message with such an array has the digest of its body, except in a reduction.
"""

import hashlib
import hmac
import pickle
from typing import Any, NoReturn

from nbdist.errors import NbdistError

from ..base import Array

_SIGNATURE_BYTES = 32
_key = b""
"""Empty on one host, where MPI opens no port, and in a script, which has no private channel."""


def set_cluster_key(cluster_key: bytes) -> None:
    """Derives a separate key, so that no signature is also valid for the controller."""
    global _key
    _key = hmac.digest(cluster_key, b"nbdist MPI messages", "sha256")


def pickle_signed(value: Any) -> bytes:
    data = pickle.dumps(value)
    return _sign_data(data) + data if _key else data


def unpickle_verified(data: bytes | bytearray, source: int) -> Any:
    """Reverses `pickle_signed`. Raises `NbdistError` if rank `source` did not have the key."""
    if _key:
        signature, data = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, _sign_data(data)):
            _reject_message(source)
    return pickle.loads(data)


def compute_body_digest(body: Array) -> bytes:
    return hashlib.sha256(body.data).digest() if _key else b""


def verify_body(body: Array, signed_digest: bytes, source: int) -> None:
    if compute_body_digest(body) != signed_digest:
        _reject_message(source)


def _sign_data(data: bytes | bytearray) -> bytes:
    """Keyed BLAKE2b, since OpenSSL's HMAC takes as long as sending a small message."""
    return hashlib.blake2b(data, key=_key, digest_size=_SIGNATURE_BYTES).digest()


def _reject_message(source: int) -> NoReturn:
    raise NbdistError(
        f"an MPI message from rank {source} failed authentication with the cluster's key, and was "
        "discarded without being unpickled. It was corrupted or forged between the hosts. Check "
        "who can reach their network, and then run `%distributed restart`"
    )
