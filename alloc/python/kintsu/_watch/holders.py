"""The variables that hold the memory, where this Python can import the rest of kintsu."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from .messages import say


class Holders:
    def __init__(self, torch: Any) -> None:
        self.text, self.graph_bytes = "", 0
        self._torch = torch
        self._lookout: Any = None
        self._is_on = True
        package = importlib.util.find_spec("kintsu")
        folder = Path(__file__).resolve().parents[1]
        if package and package.origin and Path(package.origin).resolve().parent == folder:
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(self._after_step)

    def _keep(self, text: str, graph_bytes: int) -> None:
        self.text, self.graph_bytes = text, graph_bytes

    def _live_bytes(self) -> int:
        calls = self._torch._C
        return sum(
            calls._cuda_memoryStats(device)["allocated_bytes"]["all"]["current"]
            for device in range(calls._cuda_getDeviceCount())
        )

    def _after_step(self, *_: object) -> None:
        """The program is better off without the names than with an error."""
        try:
            if not self._is_on or self._torch.compiler.is_compiling():
                return
            if not self._lookout:
                lookout = importlib.import_module("kintsu._why.lookout")
                self._lookout = lookout.Lookout(self._live_bytes, self._keep)
            self._lookout.step()
        except Exception as error:
            self._is_on = False
            say(f"the snapshot will not name the variables that hold memory: {error!r}")
