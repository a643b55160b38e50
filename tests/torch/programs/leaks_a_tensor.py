"""leaks_a_tensor.py STEPS exit|kill|signal: prints the line that leaks, and ends that way."""

import os
import signal
import sys
import time

import torch

import kintsu

history = []


def step():
    scratch = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    history.append(torch.empty(3 << 20, dtype=torch.uint8, device=scratch.device))
    return sys._getframe().f_lineno - 1


for number in range(int(sys.argv[1])):
    line = step()
    kintsu.mark_step()
    if not number:
        print(line, flush=True)
if sys.argv[2] != "exit":
    os.kill(os.getpid(), signal.SIGKILL if sys.argv[2] == "kill" else signal.SIGUSR1)
    time.sleep(0.5)
