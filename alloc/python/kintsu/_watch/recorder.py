"""When one process saves a snapshot, and which file it may replace."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from .files import Files, rank
from .history import History
from .holders import Holders
from .messages import report_line, say
from .samples import Sampler
from .settings import Settings
from .signals import ENDING, Signals, start_thread

# The main file is replaced only for a reason that is as strong, or stronger.
_REASONS = ("exit", "signal", "oom")
# After this many failures, saving them gets only a share of the time. So does sampling.
_OOMS_ALWAYS_SAVED = 8
_TIME_SHARE = 1 / 20
_ON_DEMAND_KEPT = 10  # Beside the first.
# How long a snapshot may hold up a process that was told to end. Schedulers often allow 30 s.
_PATIENCE_S = 25


def _check_backend(torch: Any) -> None:
    backend = torch.cuda.get_allocator_backend()
    if backend == "cudaMallocAsync":
        raise RuntimeError(
            "the cudaMallocAsync back end keeps no history. To record, take backend:cudaMallocAsync"
            " out of PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF"
        )
    if backend == "pluggable":
        raise RuntimeError("a pluggable allocator keeps no history")


class Recorder:
    """One thread of its own samples and saves. The program's threads only ask it, and wait.

    So a signal cannot interrupt a save, and nothing here runs under the program's graph capture or
    torch.compile, or changes its current device.
    """

    def __init__(self, torch: Any, history: History, settings: Settings) -> None:
        _check_backend(torch)
        history.start()
        self.main_file: str | None = None
        self.has_tried = False
        self._torch, self._history, self._settings = torch, history, settings
        self._files = Files(settings)
        self._sampler = Sampler(torch)
        self._holders = Holders(torch)
        self._pid = os.getpid()
        self._open = True
        self._strongest = 0  # In _REASONS, of the main file.
        self._saved_progress: Any = None  # As of the last snapshot that was not on demand.
        self._ooms = self._ooms_saved = self._on_demand_saved = 0
        self._next_oom_at = 0.0
        self._said: set[str] = set()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = start_thread("kintsu recorder", self._serve)
        self._signals = Signals(settings.signal, self._on_signal)
        torch._C._cuda_attach_out_of_memory_observer(self._on_oom)
        atexit.register(self._on_exit, None)
        self._precede_os_exit()
        os.register_at_fork(after_in_child=self._disown)
        self._signals.start(self._announce)

    def _announce(self, hears_demands: bool) -> None:
        line = f"recording process {self._pid}"
        if hears_demands:
            name = signal.Signals(self._settings.signal).name[3:]
            line += f". For a snapshot at any time: kill -{name} {self._pid}"
        say(line)

    def _precede_os_exit(self) -> None:
        """multiprocessing ends a forked child with os._exit, which atexit does not see."""
        real = os._exit

        @functools.wraps(real)
        def save_and_exit(status: int) -> NoReturn:
            with contextlib.suppress(BaseException):
                self._on_exit(_PATIENCE_S)
            real(status)

        os._exit = save_and_exit

    def _disown(self) -> None:
        self._open = self._history.is_on = False

    # ---- In other threads ----

    def _on_oom(self, *_: int) -> None:
        self._ooms += 1
        if self._ooms <= _OOMS_ALWAYS_SAVED or time.monotonic() >= self._next_oom_at:
            self._ask(self._save_oom, None)

    def _on_signal(self, number: int) -> None:
        name = signal.Signals(number).name
        if number in ENDING:
            self._ask(lambda: self._save_ending("signal", name), _PATIENCE_S)
        else:
            self._ask(lambda: self._save_on_demand(name), _PATIENCE_S)

    def _on_exit(self, patience_s: float | None) -> None:
        if not self._open:
            return
        # A launcher may repeat the signal that began the exit, so one interruption is not enough.
        for word in ("still saving a snapshot: interrupt again to go without", "gave up on it"):
            try:
                self._finish(patience_s)
                break
            except (KeyboardInterrupt, SystemExit):
                say(word)
        if self._ooms_saved and self.main_file:  # Again, below the traceback.
            times = "" if self._ooms == 1 else f" {self._ooms} times"
            say(f"memory ran out{times}. To see why: {report_line([self.main_file])}")

    def _finish(self, patience_s: float | None) -> None:
        self._signals.catch_up()
        saved = self._ask(lambda: self._save_ending("exit", None), patience_s)
        self._signals.close()
        self._open = False
        if saved:  # A daemon that Python's shutdown catches inside PyTorch aborts the process.
            self._requests.put((None, None))
            self._thread.join(patience_s)

    def _ask(self, job: Callable[[], None], patience_s: float | None) -> bool:
        # The collector may run the program's finalizers in any thread, the recorder's included.
        if not self._open or threading.current_thread() is self._thread:
            return False
        done = threading.Event()
        self._requests.put((job, done))
        if not done.wait(patience_s):
            say(f"waited {patience_s} s for a snapshot, and will wait no longer")
        return done.is_set()

    # ---- In the recorder's thread ----

    def _serve(self) -> None:
        self._sampler.exempt_thread()
        # The least of a few, since one slow sample has only waited for the GIL or the driver.
        costs_s = collections.deque([0.0], maxlen=5)
        while True:
            pause_s = max(self._settings.interval_s, min(costs_s) / _TIME_SHARE)
            try:
                job, done = self._requests.get(timeout=pause_s)
            except queue.Empty:
                began = time.monotonic()
                self._attempt(self._sampler.sample, "take a sample")
                costs_s.append(time.monotonic() - began)
                continue
            if not job:
                return
            self._attempt(job, f"save a snapshot in {os.path.dirname(self._settings.output)}")
            done.set()

    def _attempt(self, job: Callable[[], None], what: str) -> None:
        try:
            job()
        except Exception as error:
            self._say_once(f"could not {what}: {getattr(error, 'strerror', None) or repr(error)}")

    def _say_once(self, line: str) -> None:
        if line not in self._said and len(self._said) < 100:
            self._said.add(line)
            say(line)

    def _save_oom(self) -> None:
        began = time.monotonic()
        try:
            self._save_by_strength("oom", None, "first-oom" if self._ooms_saved == 1 else "")
            self._ooms_saved += 1
        finally:
            ended = time.monotonic()
            self._next_oom_at = ended + max((ended - began) / _TIME_SHARE, 1)

    def _save_ending(self, reason: str, signal_name: str | None) -> None:
        progress = self._sampler.progress()
        if progress and progress != self._saved_progress:
            self._save_by_strength(reason, signal_name)

    def _save_by_strength(self, reason: str, signal_name: str | None, keep_as: str = "") -> None:
        progress = self._sampler.progress()
        strength = _REASONS.index(reason)
        tag = "" if strength >= self._strongest else reason
        path = self._files.write(self._snapshot(reason, signal_name), tag, keep_as)
        self._saved_progress = progress
        if not tag:
            self.main_file, self._strongest = path, strength
        when = (
            f"on {signal_name}" if signal_name else "at " + reason.replace("oom", "out-of-memory")
        )
        self._say_once(f"saved a snapshot {when}. To read it: {report_line([path])}")

    def _save_on_demand(self, signal_name: str) -> None:
        number = self._on_demand_saved + 1
        path = self._files.write(self._snapshot("signal", signal_name), f"signal-{number}")
        self._on_demand_saved = number
        if number - _ON_DEMAND_KEPT > 1:
            self._files.remove(f"signal-{number - _ON_DEMAND_KEPT}")
        say(f"saved a snapshot on {signal_name}. To read it: {report_line([path])}")

    def _snapshot(self, reason: str, signal_name: str | None) -> dict[str, Any]:
        self.has_tried = True
        self._sampler.sample()
        snapshot = self._history.snapshot()
        snapshot["kintsu"] = {
            "version": 1,
            "reason": reason,
            "signal": signal_name,
            "ooms": self._ooms,
            "pid": self._pid,
            "rank": rank(),
            "torch": str(self._torch.__version__),
            "devices": self._sampler.devices(),
            "holders": self._holders.text,
            "graph_bytes": self._holders.graph_bytes,
        }
        return snapshot
