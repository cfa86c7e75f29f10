"""Sends a rank's output, logged points and activity to the supervisor, in batches."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nbdist.errors import NbdistError
from nbdist.protocol.jobs import DeliveryAck, DeliveryAckRequest, JobReport, JobRequest
from nbdist.system.interrupts import InterruptGuard
from nbdist.tracking import attempts
from nbdist.tracking.pending import flush_pending_points
from nbdist.tracking.sender import RunSender

from .output_capture import OutputCapture

_OUTPUT_PERIOD_SECONDS = 0.1
_PERIODS_PER_REPORT = 7  # each report stalls the ranks, but the latency must stay under 1 s
_PERIODS_PER_PLOTTED_REPORT = 2  # a point must be on the screen within 0.3 s
_ACK_TIMEOUT_SECONDS = 60


class Reporter:
    """Runs a thread that periodically flushes `output` and passes a `JobReport` to `send`."""

    def __init__(
        self,
        send: Callable[[JobReport | DeliveryAckRequest], None],
        output: OutputCapture,
    ) -> None:
        self._send = send
        self._output = output
        self._run_sender = RunSender(self._deliver_report)
        self._ack_ids = itertools.count()
        self._ack_events: dict[int, threading.Event] = {}
        self._job_id = 0
        self._period_count = _PERIODS_PER_REPORT
        """Between reports of new points. Activity is measured every `_PERIODS_PER_REPORT`."""
        self._lock = threading.Lock()
        self._error: Exception | None = None
        """The first error in reporting the current job."""
        attempts.send_report, attempts.save_report = self._send_report_now, self._deliver_report
        threading.Thread(target=self._run_report_loop, name="nbdist reporter", daemon=True).start()

    def begin_job(self, request: JobRequest) -> None:
        """Reports what remains of the previous job, and switches to the runs of `request`."""
        with self._record_error():  # the job must run regardless, since it may remove the cause
            flush_pending_points(wait=True)
            with self._lock:
                self._send_report()
        with self._lock:
            self._job_id, self._error = request.job_id, None
            self._period_count = (
                _PERIODS_PER_PLOTTED_REPORT if request.plot else _PERIODS_PER_REPORT
            )
            attempts.current_attempt = request.attempt
            with self._record_error():
                self._run_sender.begin_job(
                    request.default_run,
                    request.open_run,
                    request.runs_user_code,
                    request.has_own_world,
                )

    def end_job(self) -> JobReport | None:
        """Returns everything that has not been reported yet, or None if that cannot be read."""
        with self._record_error():
            flush_pending_points(wait=True)
            with self._lock:
                return JobReport(self._job_id, self._run_sender.end_job())
        return None

    def raise_if_failed(self) -> None:
        """Raises `NbdistError` if some of the current job's output or points may be lost."""
        if self._error:
            raise NbdistError(
                "the cell ran, but its output, metrics or run parameters could not be sent to the "
                f"kernel: {self._error!r}"
            )
        with self._lock:
            self._run_sender.raise_if_params_refused()

    def handle_ack(self, ack: DeliveryAck) -> None:
        self._ack_events.pop(ack.request_id).set()

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error.with_traceback(None)

    def _send_report(self, measures_activity: bool = True) -> None:
        update = self._run_sender.read_update(measures_activity)
        if update.deltas or update.job_activity or update.resume_times:
            self._send(JobReport(self._job_id, update))

    def _send_report_now(self) -> None:
        with InterruptGuard(), self._record_error(), self._lock:
            self._send_report()

    def _deliver_report(self, save_timeout: float = 0) -> None:
        """The channel's buffers are unbounded, so only an acknowledgement shows they are empty."""
        self._send_report_now()
        request = DeliveryAckRequest(next(self._ack_ids), save_timeout)
        is_received = self._ack_events[request.request_id] = threading.Event()
        with InterruptGuard():
            self._send(request)
        is_received.wait(_ACK_TIMEOUT_SECONDS)

    def _run_report_loop(self) -> None:
        while True:
            # Aligned to the wall clock, so that ranks that wait for each other stall together.
            period_index = int(time.time() / _OUTPUT_PERIOD_SECONDS) + 1
            time.sleep(_OUTPUT_PERIOD_SECONDS - time.time() % _OUTPUT_PERIOD_SECONDS)
            with self._record_error():
                self._output.send_new_output()
                flush_pending_points(wait=False)
                has_new_runs = self._run_sender.has_new_runs
                if period_index % self._period_count == 0 or has_new_runs:
                    is_activity_due = period_index % _PERIODS_PER_REPORT < self._period_count
                    with self._lock:  # held while sending, so that no report follows its result
                        self._send_report(is_activity_due or has_new_runs)
