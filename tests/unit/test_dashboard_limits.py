"""What dashboards keep in memory, and how an exported page divides its size."""

import base64
import gzip
import json
import re
from array import array
from unittest.mock import Mock

import numpy as np

import nbdist
from nbdist import Run
from nbdist.display.charts.dashboard.page import render_page


def create_points(count):
    return array("d", np.repeat(np.arange(count, dtype=float), 3).tobytes())


def test_short_lines_leave_their_share_of_a_page_to_long_lines():
    points = {(f"short {index}", 0): create_points(2) for index in range(50)}
    run = Run(points=points | {("long", 0): create_points(5000)})
    html = render_page([run], max_bytes=2_500_000).html.decode()
    data = json.loads(gzip.decompress(base64.b64decode(re.search(r'id="data">(.*?)<', html)[1])))
    [line] = data["scene"]["charts"]["header"]["panels"][-1]["lines"]
    assert line["pointCount"] == 5000


def test_oldest_unrendered_dashboard_is_closed():
    dashboards = [nbdist.dashboard(Run()) for _ in range(6)]
    try:
        for dashboard in dashboards:
            assert dashboard.model_id  # connects it, as a display does
            dashboard._displays.append(Mock())
            dashboard._handle_message({"type": "close", "hadView": False, "displayCount": 0}, [])
            if dashboard is dashboards[0]:  # it is rendered late
                dashboard._handle_message({"type": "open", "revision": 0}, [])
        assert [index for index, item in enumerate(dashboards) if not item.comm] == [1]
    finally:
        for dashboard in dashboards:
            dashboard.close()
