"""What only Python can add to one of kintsu's recordings, between the steps of a job."""

import time
from collections.abc import Iterator

from . import _steps
from ._library import lib
from ._watch.messages import say
from ._watch.nvml import ProcessMeter
from ._why.lookout import Lookout

SECONDS_BETWEEN_READINGS = 0.1
TIME_SHARE = 1 / 200  # That NVML may take.


def _devices() -> Iterator[int]:
    mask = lib.kintsu_framework_devices()
    return (device for device in range(mask.bit_length()) if mask >> device & 1)


def _keep(text: str, graph_bytes: int) -> None:
    lib.kintsu_framework_record_holders(text.encode(errors="replace"), graph_bytes)


class _Annotator:
    def __init__(self) -> None:
        self._recording = self._failed_recording = 0
        self._lookout: Lookout
        self._meters: dict[int, ProcessMeter] = {}
        self._next_reading = 0.0

    def step(self) -> None:
        """The program is better off without the additions than with an error."""
        if (recording := lib.kintsu_framework_recording()) in (0, self._failed_recording):
            return
        try:
            self._annotate(recording)
        except Exception as error:
            self._failed_recording = recording
            say(f"the recording will not name the variables that hold memory: {error!r}")

    def _annotate(self, recording: int) -> None:
        if recording != self._recording:
            self._recording = recording
            self._lookout = Lookout(lib.kintsu_framework_live_bytes, _keep)
        self._lookout.step()
        if time.monotonic() < self._next_reading:
            return
        self._meters |= {
            each: ProcessMeter(each) for each in _devices() if each not in self._meters
        }
        began = time.monotonic()
        for device, meter in self._meters.items():
            if used := meter.read():
                lib.kintsu_framework_record_process_bytes(device, used)
        self._next_reading = began + max(
            SECONDS_BETWEEN_READINGS, (time.monotonic() - began) / TIME_SHARE
        )


def annotate_recordings() -> None:
    _steps.listeners.append(_Annotator().step)
