"""Fails if torch's rendezvous no longer creates its store in the way that nbdist patches."""

import importlib

import psutil

from nbdist.compat.torch_store import bind_local_stores_to_loopback
from nbdist.system.network import find_free_port


def test_rendezvous_store_listens_only_on_loopback(monkeypatch):
    module = importlib.import_module("torch.distributed.rendezvous")
    monkeypatch.setattr(module, "TCPStore", module.TCPStore)  # undoes the patch afterwards
    bind_local_stores_to_loopback()
    port = find_free_port()
    store, _, _ = next(module.rendezvous(f"tcp://127.0.0.1:{port}", rank=0, world_size=1))
    store.set("key", "value")
    assert store.get("key") == b"value"
    listeners = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listeners if address.port == port] == ["127.0.0.1"]
