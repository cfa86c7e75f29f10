"""Writes TensorBoard's event files, and times its first chart."""

import re
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE, masked_crc32c

from .browser import TIMEOUT_MILLISECONDS, VIEWPORT

# Its lines are on a canvas in a worker. The axis gets the data's range just before they are drawn.
_HAS_CHART = """() => [...document.querySelectorAll("scalar-card .x-axis text")]
    .some(tick => parseFloat(tick.textContent) > 1) && Date.now() / 1000"""
_POLL_SECONDS = 0.05


def write_event_file(directory: Path, points: np.ndarray) -> None:
    """Writes rows of step, time and value as "loss". `add_scalar` would take minutes for these."""
    summary = Summary(value=[Summary.Value(tag="loss", simple_value=1)])
    template = Event(wall_time=1, step=2**14, summary=summary).SerializeToString()
    events = np.tile(np.frombuffer(template, np.uint8), (len(points), 1))
    steps = points[:, :1].astype(np.int64)
    events[:, 1:9] = points[:, 1:2].astype("<f8").view(np.uint8)
    events[:, 10:13] = steps >> [0, 7, 14] & 127 | [128, 128, 0]  # a varint, padded to 3 bytes
    events[:, -4:] = points[:, 2:].astype("<f4").view(np.uint8)
    checksums, table = np.full(len(points), 0xFFFFFFFF, np.uint32), np.array(CRC_TABLE, np.uint32)
    for column in events.T:
        checksums = table[(checksums ^ column) & 255] ^ checksums >> 8
    checksums = (~checksums >> 15 | ~checksums << 17) + np.uint32(0xA282EAD8)
    length = struct.pack("<Q", len(template))
    header = np.frombuffer(length + struct.pack("<I", masked_crc32c(length)), np.uint8)
    records = [np.tile(header, (len(points), 1)), events, checksums[:, None].view(np.uint8)]
    directory.mkdir(parents=True)
    np.hstack(records).tofile(directory / "events.out.tfevents.0.benchmark")


def time_tensorboard(
    browser: Any, log_directory: Path, run_count: int, repeat_count: int
) -> tuple[float, list[float]]:
    """Returns the seconds to a chart from the server's start, and from each later page load.

    The first chart may show a single run. The later loads wait until the server has read them all.
    """
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={log_directory}"]
    command += ["--host=127.0.0.1", "--port=0", "--load_fast=true"]
    start_time = time.time()
    with (
        browser.new_context(viewport=VIEWPORT) as context,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            page = context.new_page()
            matches = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stderr)
            url = next(filter(None, matches))[0]

            def wait_for_runs(count: int) -> None:
                deadline = time.monotonic() + TIMEOUT_MILLISECONDS / 1000
                while len(context.request.get(f"{url}data/plugin/scalars/tags").json()) < count:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"TensorBoard has not read {count} runs")
                    time.sleep(_POLL_SECONDS)

            def time_page_load(start_time: float) -> float:
                page.goto(f"{url}#timeseries", wait_until="commit")
                chart_time = page.wait_for_function(_HAS_CHART, timeout=TIMEOUT_MILLISECONDS)
                seconds = chart_time.json_value() - start_time
                page.goto("about:blank")
                return seconds

            wait_for_runs(1)  # a page that finds none would retry only after 30 s
            cold_seconds = time_page_load(start_time)
            wait_for_runs(run_count)
            return cold_seconds, [time_page_load(time.time()) for _ in range(repeat_count)]
        finally:
            server.terminate()
