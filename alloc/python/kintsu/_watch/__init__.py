"""What `kintsu record` does inside each Python of a job.

boot/sitecustomize.py loads this folder as a package of its own, in whichever Python the job uses.
So it suits Python 3.8 and PyTorch 2.1, and needs nothing else of kintsu's. Until PyTorch starts
CUDA there is no thread and no signal handler, and most of these modules are not even imported.
"""

from __future__ import annotations

import atexit
import os
import sys

from .messages import report_line, say
from .settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The process id of the outermost Python, which has the last word on the whole job.
_LEADER = "KINTSU_WATCH_LEADER"


def _keep_interrupt_status() -> None:
    """Python dies by SIGINT after an uncaught Ctrl-C, but some releases forget that at any exec(),
    as there may be in an import or a snapshot. One that ends the same way reminds them.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        try:
            exec("raise KeyboardInterrupt")
        except KeyboardInterrupt:
            return


class Watch:
    def __init__(self) -> None:
        self._settings = Settings()
        self._why_nothing = "never imported PyTorch"
        self._recorder: Any = None
        atexit.register(_keep_interrupt_status)  # It runs last.
        if os.environ.setdefault(_LEADER, str(os.getpid())) == str(os.getpid()):
            atexit.register(self._sum_up, os.getpid())

    def attach(self, torch: Any) -> None:
        """Arrange to record from when the program starts CUDA, ahead of its first allocation."""
        try:
            from .history import History

            history = History(torch, self._settings.events, self._settings.stacks)
            self._why_nothing = "never started CUDA through PyTorch"
            torch.cuda._lazy_call(lambda: self._start(torch, history))
        except Exception as error:
            self._give_up(error)

    def _start(self, torch: Any, history: Any) -> None:
        try:
            from .recorder import Recorder

            self._recorder = Recorder(torch, history, self._settings)
            self._why_nothing = "took no GPU memory from PyTorch's allocator"
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """The program is better off running unrecorded than not at all."""
        self._why_nothing = "could not be watched"
        say(f"process {os.getpid()} runs unrecorded: {error}")

    def _sum_up(self, leader: int) -> None:
        if os.getpid() != leader:
            return
        from .files import main_files

        paths = main_files(self._settings)
        own = self._recorder and self._recorder.main_file
        if paths and paths != [own]:
            say(f"to read what the job saved: {report_line(paths)}")
        elif not paths and not (self._recorder and self._recorder.has_tried):
            program = os.path.basename(sys.argv[0]) if sys.argv else ""
            who = program if program[:1] not in ("", "-", "_") else "this Python"
            say(f"nothing was recorded: {who} {self._why_nothing}, and no child saved a snapshot")
