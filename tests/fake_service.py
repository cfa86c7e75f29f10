"""Stands in for the ranks in a supervisor process. Files in the working directory control it."""

import os
import subprocess
import time
from pathlib import Path

import psutil

from nbdist.errors import ClusterError


class FakeService:
    size = 2
    is_running = True
    unreported_failure = ""

    def __init__(self):
        self._child = subprocess.Popen(
            ["sleep", "600"], env=psutil.Process().environ(), start_new_session=True
        )
        with open("children", "a") as children:
            print(self._child.pid, file=children)
        try:
            print(
                "waiting for nodes", len(os.environ.get("LARGE", "")), os.getenv("JPY_PARENT_PID")
            )
            while Path("pending").exists():
                time.sleep(0.01)
            if Path("broken").exists():
                raise ClusterError("the cluster did not start: no nodes")
        except BaseException:
            self.stop()
            raise

    @property
    def is_busy(self):
        if Path("hung").exists():
            Path("hung").unlink()
            time.sleep(600)
        return Path("busy").exists()

    def serve_connection(self, connection):
        connection.recv(1)

    def stop(self, notice_path=None):
        self._child.kill()
        self._child.wait()
