"""The thread that writes gradients while the model works on."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from projection_kit import read_store

from kintsu.attribution import StoreWriter, _resumable
from kintsu.attribution._spool import Spool


def test_ctrl_c_waits_for_the_work_in_hand():
    done = []

    def work():
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        done.append(True)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), Spool() as spool:
            spool.put(work)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert done


def test_a_failure_is_not_hidden_by_a_later_one():
    def fail_twice():
        with Spool() as spool:
            spool.put(lambda: 1 / 0)
            raise KeyError

    with pytest.raises(ZeroDivisionError) as raised:
        fail_twice()
    assert isinstance(raised.value.__context__, KeyError)


def test_it_works_after_the_main_thread_has_ended():
    script = """
import threading
from kintsu.attribution._spool import Spool
def work():
    with Spool() as spool:
        started.set()
        threading.main_thread().join()
        spool.put(lambda: print("written"))
started = threading.Event()
threading.Thread(target=work).start()
started.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "written\n"


def test_rows_whose_sync_failed_are_never_noted(tmp_path, monkeypatch):
    store = _resumable.SharedStore(tmp_path, {"a": 3}, "tables")
    store.open(4, 0, bool, "recipe")
    failures = [OSError(errno.EIO, "the disk failed")]

    def fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(_resumable, "SECONDS_BETWEEN_NOTES", 0)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="the disk failed"):
        store.write([range(2), range(2, 4)], lambda _: (torch.ones(2, 3), lambda: None))
    store.close()
    assert store.open(4, 0, bool, "recipe") == [range(4)]
    store.close()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_rows_of_any_type_are_converted(tmp_path, dtype):
    with StoreWriter(tmp_path, {"a": 3}, "tables") as store:
        store.append(torch.tensor([[1, 2, 3]]).to(dtype))
    assert read_store(tmp_path)[1].tolist() == [[1, 2, 3]]
