"""Time the projectors beside plain PyTorch and the memory's bandwidth.

Needs a GPU and kintsu's Python package. Prints Markdown, and exits with 1 unless SJLT is 8 times as
fast as `index_add_` in every row, and FactGraSS, as called, twice as fast as its PyTorch form over
a block of Llama-3.1-8B in bfloat16.

Both sides get the same tables, sum in float32 and write into columns of a wider tensor. PyTorch's
figure is that of the fastest of its forms. Inputs are random, and take turns so that none is still
in the cache. "Called" is the time of a loop in Python. "Queued" holds the GPU back until the loop
has ended, which leaves the host's time out. One of kintsu's calls may start while the last one
ends, so "apart" puts a tiny kernel after each call of either side, as a model would. "Floor" is the
time of reading the inputs at the ceiling, taking memory to be read 64 bytes at a time.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kintsu.attribution import SJLT, FactGraSS, GraSS, LoGra

Form = Callable[..., Any]
ROUNDS = 5
UNCACHED_BYTES = 512 << 20
SAMPLES, TOKENS = 6, 1024
# Name, inputs, outputs, and how many of them a block has.
LLAMA = (
    ("q, o", 4096, 4096, 2),
    ("k, v", 4096, 1024, 2),
    ("gate, up", 4096, 14336, 2),
    ("down", 14336, 4096, 1),
    ("head", 4096, 128256, 0),
)
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


@dataclass
class Times:
    """Microseconds a call."""

    called: float
    queued: float


def time_form(
    form: Form, sets: list[list[Tensor]], out: Tensor, calls: int, apart: bool = False
) -> Times:
    spacer = torch.empty(1, device="cuda")

    def once(hold: bool) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if hold:
            torch.cuda._sleep(calls * 400_000)
        start.record()
        for call in range(calls):
            form(*sets[call % len(sets)], out)
            if apart:
                spacer.zero_()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / calls

    once(False)
    return Times(*(median(once(hold) for _ in range(ROUNDS)) for hold in (False, True)))


def race(
    projector: Any,
    forms: list[Form],
    shapes: list[tuple[int, ...]],
    dtype: Any,
    calls: int,
    apart: bool = False,
) -> tuple[Times, Times]:
    """kintsu's times and PyTorch's, once they are seen to agree."""
    sets: list[list[Tensor]] = []
    while sum(tensor.nbytes for each in sets for tensor in each) < UNCACHED_BYTES:
        sets.append([torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes])
    out = torch.empty(shapes[0][0], 3 * projector.width, device="cuda").chunk(3, 1)[1]
    own = projector(*sets[0])
    for form in forms:
        form(*sets[0], out.fill_(torch.nan))
        # PyTorch's LoGra rounds what it has compressed.
        tolerance = 1e-2 if isinstance(projector, LoGra) and dtype != F32 else 1e-4
        if not (own - out).norm() <= tolerance * own.norm():
            sys.exit(f"{type(projector).__name__} disagrees with {form.__name__} on {shapes}")
    peers = [time_form(form, sets, out, calls, apart) for form in forms]
    best = Times(min(each.called for each in peers), min(each.queued for each in peers))
    return time_form(projector, sets, out, calls, apart), best


def tables_of(projector: Any) -> dict[str, Tensor]:
    return {name: table.cuda() for name, table in projector.tables().items()}


def sjlt_form(tables: dict[str, Tensor]) -> Form:
    buckets, signs = tables["buckets"].T.contiguous(), tables["signs"].T.float().contiguous()
    copies = list(zip(buckets, signs / len(signs) ** 0.5, strict=True))

    def index_add(values: Tensor, out: Tensor) -> None:
        out.zero_()
        for columns, factors in copies:
            out.index_add_(1, columns, values * factors)

    return index_add


def product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == F32:
        return torch.bmm(left.mT, right)
    return torch.bmm(left.mT, right, out_dtype=F32)


def factgrass_forms(projector: Any) -> list[Form]:
    tables = tables_of(projector)
    sjlt, across, down = sjlt_form(tables), tables["input_mask"], tables["output_mask"]

    def index_select(inputs: Tensor, gradients: Tensor, out: Tensor) -> None:
        kept = product(gradients.index_select(2, down), inputs.index_select(2, across))
        sjlt(kept.flatten(1), out)

    def subscript(inputs: Tensor, gradients: Tensor, out: Tensor) -> None:
        sjlt(product(gradients[..., down], inputs[..., across]).flatten(1), out)

    return [index_select, subscript]


def logra_forms(projector: Any, dtype: Any) -> list[Form]:
    across, down = (
        (matrix / matrix.shape[1] ** 0.5).to(dtype) for matrix in tables_of(projector).values()
    )

    def matmul(inputs: Tensor, gradients: Tensor, out: Tensor) -> None:
        out.copy_(product(gradients @ down, inputs @ across).flatten(1))

    return [matmul]


def row(*cells: object) -> None:
    print("| " + " | ".join(str(cell).removeprefix("torch.") for cell in cells) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---|---|" + "--:|" * (len(cells) - 2))


def measure_ceiling() -> float:
    """Bytes a microsecond: the better of a copy, counted both ways, and a sum."""
    source = torch.randn(1 << 28, device="cuda")
    copy = time_form(lambda a, b: b.copy_(a), [[source]], torch.empty_like(source), 5).queued
    read = time_form(lambda a, _: a.sum(), [[source]], source, 5).queued
    rates = 2 * source.nbytes / copy, source.nbytes / read
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"A copy moves {rates[0] / 1e3:,.0f} GB/s, and a sum reads {rates[1] / 1e3:,.0f} GB/s")
    return float(max(rates))


def run_sjlt(ceiling: float) -> bool:
    header("SJLT", "Type", "kintsu, µs", "GB/s", "Of the ceiling", "`index_add_`, µs", "Ratio")
    ratios = []
    for samples, inputs, width, copies, dtype in (
        (64, 1 << 22, 4096, 1, F32),
        (64, 1 << 22, 4096, 1, BF16),
        (64, 1 << 22, 4096, 1, F16),
        (64, 1 << 22, 256, 1, F32),
        (64, 1 << 22, 8192, 1, F32),
        (64, 1 << 22, 16384, 1, F32),
        (64, 1 << 22, 65536, 1, F32),
        (64, 1 << 22, 4096, 4, F32),
        (7, 4_830_001, 2048, 1, F32),
        (1024, 109_386, 4096, 1, F32),
        (1, 1 << 25, 4096, 1, F32),
    ):
        projector = SJLT(inputs, width, copies=copies)
        forms = [sjlt_form(tables_of(projector))]
        own, peer = race(projector, forms, [(samples, inputs)], dtype, 4)
        rate = samples * inputs * dtype.itemsize / own.called
        ratios.append(peer.called / own.called)
        name = f"{samples:,} x {inputs:,} to {width:,}" + f", c = {copies}" * (copies > 1)
        speed = f"{own.called:,.0f}", f"{rate / 1e3:,.0f}", f"{rate / ceiling:.0%}"
        row(name, dtype, *speed, f"{peer.called:,.0f}", f"{ratios[-1]:.1f}")
    return min(ratios) >= 8


def compare(name: str, dtype: Any, own: Times, peer: Times, floor: float) -> None:
    cells = []
    for ours, theirs in ((own.called, peer.called), (own.queued, peer.queued)):
        cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]
    row(name, dtype, *cells, f"{floor:.1f}")


def comparison_header(title: str) -> None:
    header(title, "Type", "Called, µs", "PyTorch", "Ratio", "Queued", "PyTorch", "Ratio", "Floor")


def touched_bytes(mask: Tensor, dtype: Any) -> int:
    return 64 * len((mask * dtype.itemsize // 64).unique())


def run_layers(
    kind: Any, width: int, dtype: Any, ceiling: float, each_layer: bool = False, apart: bool = False
) -> float:
    """Gives the ratio over a block, as called."""
    own_sum, peer_sum, floor_sum = Times(0, 0), Times(0, 0), 0.0
    for seed, (name, inputs, outputs, count) in enumerate(LLAMA):
        if not count and not each_layer:
            continue
        projector = kind(inputs, outputs, width, seed=seed)
        if kind is LoGra:
            forms, token_bytes = logra_forms(projector, dtype), (inputs + outputs) * dtype.itemsize
        else:
            masks = [table for key, table in projector.tables().items() if key.endswith("mask")]
            forms = factgrass_forms(projector)
            token_bytes = sum(touched_bytes(mask, dtype) for mask in masks)
        shapes: list[tuple[int, ...]] = [(SAMPLES, TOKENS, inputs), (SAMPLES, TOKENS, outputs)]
        own, peer = race(projector, forms, shapes, dtype, 36, apart)
        floor = SAMPLES * TOKENS * token_bytes / ceiling
        if each_layer:
            compare(f"{name}: {inputs:,} to {outputs:,}", dtype, own, peer, floor)
        floor_sum += count * floor
        for total, part in ((own_sum, own), (peer_sum, peer)):
            total.called += count * part.called
            total.queued += count * part.queued
    compare(f"A block, width {width:,}" + ", apart" * apart, dtype, own_sum, peer_sum, floor_sum)
    return peer_sum.called / own_sum.called


def run_factgrass(ceiling: float) -> bool:
    comparison_header("FactGraSS")
    ratio = run_layers(FactGraSS, 4096, BF16, ceiling, each_layer=True)
    run_layers(FactGraSS, 4096, BF16, ceiling, apart=True)
    for width, dtype in ((4096, F16), (4096, F32), (1024, BF16), (256, BF16)):
        run_layers(FactGraSS, width, dtype, ceiling)
    return ratio >= 2


def run_others(ceiling: float) -> bool:
    comparison_header("LoGra")
    for dtype, apart in ((BF16, False), (BF16, True), (F32, False)):
        run_layers(LoGra, 4096, dtype, ceiling, apart=apart)

    comparison_header("GraSS")
    projector = GraSS(1 << 22, 4096)
    tables = tables_of(projector)
    sjlt, mask = sjlt_form(tables), tables["input_mask"]
    forms: list[Form] = [lambda values, out: sjlt(values.index_select(1, mask), out)]
    own, peer = race(projector, forms, [(1024, 1 << 22)], F32, 8)
    floor = 1024 * touched_bytes(mask, F32) / ceiling
    compare("1,024 x 4,194,304 to 4,096", F32, own, peer, floor)
    return True


def main() -> int:
    sections = {"sjlt": run_sjlt, "factgrass": run_factgrass, "others": run_others}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections, action="append")
    names = parser.parse_args().only or sections
    torch.manual_seed(0)
    ceiling = measure_ceiling()
    missed = [name for name in names if not sections[name](ceiling)]
    if missed:
        print(f"\nMissed the target: {', '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
