"""A fake of the endpoints of Comet's service that its SDK needs, on loopback."""

import gzip
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_INTERVAL_SETTINGS = [
    "is_alive_beat_duration_millis",
    "gpu_monitor_interval_millis",
    "cpu_monitor_interval_millis",
    "parameter_update_interval_millis",
]


class FakeCometServer(ThreadingHTTPServer):
    """`error_statuses` maps a path's suffix to an HTTP status, or to None to block the request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.projects, self.metrics, self.error_statuses = {}, {}, {}
        self.request_bodies = []
        self.unblocked = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.unblocked.set()
        self.shutdown()
        self.server_close()

    def build_response(self, path, body):
        for suffix, status in list(self.error_statuses.items()):
            if path.endswith(suffix) and status:
                return status, {"msg": f"rejected {body}"}  # which holds the API key
            if path.endswith(suffix):
                self.unblocked.wait()
        if path.endswith(("logger/add/run", "logger/get/run")):
            key = body.get("experimentKey") or body["previousExperiment"]
            self.projects.setdefault(key, body.get("projectName"))
            return 200, {"runId": key, "project_id": "p", "focusUrl": f"{self.url}p/"}
        if path.endswith("batch/logger/experiment/metric"):
            metrics = self.metrics.setdefault(body["experimentKey"], {})
            for value in body["values"]:
                if (name := value["metricName"]) != "process duration":
                    metrics.setdefault(name, []).append((value["step"], value["metricValue"]))
        return 200, dict.fromkeys(_INTERVAL_SETTINGS, 10_000) | {"version": "3.62.294"}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            data = gzip.decompress(data)
        self.server.request_bodies.append(data)
        body = json.loads(data) if data.startswith(b"{") else {}
        status, response = self.server.build_response(self.path.partition("?")[0], body)
        encoded = json.dumps(response).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass
