"""Runs a model whose weights are a quarter too large for the limit, and prints what came of it."""

import ctypes
import json
import os
import sys
import threading

import torch

import kintsu

MIB = 1 << 20
WIDTH = 2048  # Each weight has 16 MiB.
mode = sys.argv[1]
core = kintsu._library.lib
is_simulated = hasattr(core, "sim_runtime_use")


def pattern(number):
    return (torch.arange(WIDTH * WIDTH) % 251 + number).view(WIDTH, WIDTH) / 1e5


def on_host():
    return {block.address for block in kintsu.live_blocks() if block.spilled}


def products_on_host():
    return core.sim_runtime_products_on_host() if is_simulated else 0


def check_layouts():
    """The simulator multiplies nothing, but it keeps the first operand of its last product."""
    kintsu.configure("limit=64MiB")
    ballast = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    weight = pattern(0).cuda()
    del ballast
    assert weight.data_ptr() in on_host()
    twin = pattern(0).cuda()
    cuts = (
        lambda w: w,
        lambda w: w.t(),
        lambda w: w[3:],
        lambda w: w[:, 5:],
        lambda w: w[1:, 1:-9],
    )
    for cut in cuts:
        x = torch.ones(8, len(cut(weight)), device="cuda")
        product = x @ cut(weight)
        if is_simulated:
            core.sim_runtime_last_operand.restype = ctypes.c_uint64
            first = core.sim_runtime_last_operand()
            assert first % 512 == cut(weight).data_ptr() % 512
            rest = WIDTH * WIDTH - cut(weight).storage_offset()
            copy = torch.frombuffer(
                (ctypes.c_float * rest).from_address(first), dtype=torch.float32
            )
            assert copy.as_strided(cut(weight).shape, cut(weight).stride()).equal(cut(pattern(0)))
        else:
            assert product.equal(x @ cut(twin))
    assert not products_on_host()
    return {"checked": len(cuts)}


def infer():
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS takes its workspace.
    kintsu.configure(f"limit={torch.cuda.memory_reserved() + 192 * MIB}")
    with torch.device("cuda"):
        offset = torch.empty(
            MIB + 4096, dtype=torch.uint8
        )  # A relocated weight lies on both sides.
        layers = {"embedding": torch.nn.Embedding(WIDTH, WIDTH)}
        layers |= {str(i): torch.nn.Linear(WIDTH, WIDTH, bias=False) for i in range(14)}
    for number, layer in enumerate(layers.values()):
        layer.weight.requires_grad_(False).copy_(pattern(number))
    addresses = {name: layer.weight.data_ptr() for name, layer in layers.items()}
    born_on_host = on_host()
    if mode == "captured":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass
    if mode == "thread":
        ready = threading.Event()

        def use_the_gpu():
            torch.empty(1, device="cuda")
            ready.set()
            threading.Event().wait()

        threading.Thread(target=use_the_gpu, daemon=True).start()
        ready.wait()

    model = torch.nn.Sequential(*layers.values())
    ids = torch.arange(512).cuda()
    with torch.inference_mode(mode == "inference_mode"):
        for _ in range(3):
            before = kintsu.stats()["spills"], products_on_host()
            model(ids)
    found = {
        "spills_in_last_pass": kintsu.stats()["spills"] - before[0],
        "products_on_host": products_on_host() - before[1],
        "relocated": [name for name, at in addresses.items() if at in on_host() - born_on_host],
    }

    def is_intact():
        return all(
            layer.weight.data_ptr() == addresses[name] and layer.weight.cpu().equal(pattern(number))
            for number, (name, layer) in enumerate(layers.items())
        )

    found["intact"] = is_intact()
    embedding = layers["embedding"].weight
    found["intact"] &= embedding.clone().cpu().equal(pattern(0))
    embedding.zero_().copy_(pattern(0))
    kintsu.configure("limit=1GiB")
    for _ in range(40_000):
        torch.empty(1, device="cuda")
    found["host_mib_once_there_is_room"] = kintsu.stats()["spilled_bytes"] // MIB
    found["intact"] &= is_intact()
    del offset
    return found


if mode == "forked":
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if is_simulated:
        core.sim_runtime_restart(ctypes.c_uint64(2 << 30))
        kintsu.configure("spill=on")
print(json.dumps(check_layouts() if mode == "layouts" else infer()))
assert core.kintsu_check() == 0
assert not (is_simulated and core.sim_runtime_violation())
