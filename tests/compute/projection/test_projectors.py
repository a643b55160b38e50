"""The projectors on tensors. test_projection.c has the odd sizes."""

import copy
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from projection_kit import DEVICE, error, projected, sjlt

from kintsu.attribution import SJLT, FactGraSS, GraSS, LoGra, RandomMask

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def whole(inputs, gradients):
    with_ones = torch.nn.functional.pad(inputs.double(), (0, 1), value=1)
    return gradients.double().mT @ with_ones


def word(key, index):
    """As docs/file-formats.md gives it."""
    z = (key + index * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def draws(seed, table, limit, count):
    return [word(word(seed, table), i + 1) * limit >> 64 for i in range(count)]


def test_the_manual_describes_the_generator():
    def mask(table, limit, count):
        return sorted(list(dict.fromkeys(draws(9, table, limit, 999)))[:count])

    def signs(table, count):
        return [1 - 2 * bit for bit in draws(9, table, 2, count)]

    assert word(0, 1) == 0xE220A8397B1DCDAF
    options = {"bias": True, "seed": 9, "device": DEVICE}
    tables = (
        FactGraSS(20, 30, 16, copies=2, **options).tables() | LoGra(20, 30, 16, **options).tables()
    )
    assert {name: table.flatten().tolist() for name, table in tables.items()} == {
        "input_mask": mask(1, 21, 8),
        "output_mask": mask(2, 30, 8),
        "buckets": draws(9, 3, 16, 128),
        "signs": signs(4, 128),
        "input_matrix": signs(5, 21 * 4),
        "output_matrix": signs(6, 30 * 4),
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [SJLT, RandomMask, GraSS])
def test_vectors_go_into_a_slice_of_columns(kind, dtype):
    projector = kind(3001, 100, device=DEVICE)
    gradients = randn(5, 3010, dtype=dtype)[:, 3:3004]
    rows = torch.full((5, 107), 7.0, device=DEVICE)
    projector(gradients, rows[:, 3:103])
    assert error(rows[:, 3:103], projected(projector, gradients)) < 1e-6
    assert (rows[:, :3] == 7).all()
    assert (rows[:, 103:] == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [LoGra, FactGraSS])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda factor: factor,
        lambda factor: factor.transpose(0, 1),
        lambda factor: factor.mT.contiguous().mT,
        lambda factor: factor[:, :1].expand_as(factor),
        lambda factor: factor[:, 0],
        lambda factor: factor.unflatten(1, (2, 5)),
    ],
)
def test_factors_give_the_projection_of_the_whole_gradient(kind, dtype, arrange):
    projector = kind(24, 40, 256, bias=True, device=DEVICE)
    factors = [arrange(randn(3, 10, size, dtype=dtype)) for size in (24, 40)]
    gradient = whole(*(each.reshape(len(each), -1, each.shape[-1]) for each in factors))
    assert error(projector(*factors), projected(projector, gradient)) < 1e-6


def test_given_tables_are_the_ones_used():
    mask, buckets, signs = [4, 0, 2], [1, 1, 0], [1, -1, -1]
    projector = GraSS(5, 2, input_mask=mask, buckets=buckets, signs=signs, device=DEVICE)
    assert projector(torch.tensor([[1.0, 2, 4, 8, 16]], device=DEVICE)).tolist() == [[-4, 15]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_given_matrices_are_rounded_to_the_operands_type(dtype):
    matrices = {"input_matrix": randn(25, 6), "output_matrix": randn(40, 3)}
    rounded = {name: matrix.to(dtype) for name, matrix in matrices.items()}
    factors = randn(3, 10, 24, dtype=dtype), randn(3, 10, 40, dtype=dtype)
    found = LoGra(24, 40, 18, bias=True, device=DEVICE, **matrices)(*factors)
    wanted = projected(LoGra(24, 40, 18, bias=True, device="cpu", **rounded), whole(*factors))
    assert error(found, wanted) < 1e-6


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(SJLT, (99, 9)), (RandomMask, (99, 9)), (GraSS, (99, 9))]
    + [(kind, (30, 20, 9)) for kind in (LoGra, FactGraSS)],
)
def test_tables_rebuild_the_projector_on_any_device(kind, sizes):
    first = kind(*sizes, seed=5, device=DEVICE)
    assert kind(*sizes, device="cpu", **first.tables()).fingerprint == first.fingerprint
    assert kind(*sizes, device="cpu").fingerprint != first.fingerprint


def test_sjlt_keeps_inner_products():
    vectors = randn(8, 20000) + randn(1, 20000)
    short = SJLT(20000, 4096, copies=2, device=DEVICE)(vectors)
    assert error(short @ short.T, (vectors @ vectors.T).cpu().double()) < 0.06


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p, x: p(x[:, :9]), "has shape"),
        (lambda p, x: p(x.double()), "not float32"),
        (lambda p, x: p(x.to("meta")), "is on meta"),
        (lambda p, x: p(x, x.new_empty(3, 5)), "out has shape"),
        (lambda p, x: p(x, x.new_empty(4, 3).T), "row-major"),
        (lambda p, x: p(x, x.new_empty(1, 4).expand(3, 4)), "row-major"),
        (lambda p, x: p(x, add=True), "needs `out`"),
        (lambda p, x: p(x, scale=0), "zero"),
        (lambda p, x: LoGra(10, 10, 4, device=DEVICE)(x, x[:2]), "the shapes are"),
        (lambda p, x: LoGra(10, 10, 4, device=DEVICE)(x, x.half()), "types differ"),
        (lambda p, x: SJLT(-1, 4), "out of range"),
        (lambda p, x: SJLT(3, 4, device="meta"), "cannot project on"),
        (lambda p, x: SJLT(3, 4, buckets=[0, 1], device=DEVICE), "buckets has shape"),
        (lambda p, x: SJLT(2, 4, buckets=[0, 4], device=DEVICE), r"buckets\[1\] is 4"),
        (lambda p, x: SJLT(2, 4, buckets=[0, 2**32], device=DEVICE), "fit int32"),
        (lambda p, x: SJLT(2, 4, signs=[1, 1.5], device=DEVICE), "whole numbers"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(SJLT(10, 4, device=DEVICE), randn(3, 10))


def test_no_samples_and_no_tokens():
    assert SJLT(10, 4, device=DEVICE)(randn(0, 10)).shape == (0, 4)
    found = FactGraSS(5, 6, 4, device=DEVICE)(randn(2, 0, 5), randn(2, 0, 6))
    assert found.tolist() == [[0] * 4] * 2


def test_a_copy_cannot_outlive_the_tables():
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(SJLT(10, 4, device=DEVICE))


def test_importing_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; import kintsu.attribution"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@gpu
def test_a_batch_of_more_than_2_to_the_31_elements():
    projector = SJLT(4_194_301, 4096)
    gradients = torch.randn(520, 4_194_301, dtype=torch.bfloat16, device="cuda")
    found, ends = projector(gradients), [0, 511, 512, 519]
    assert torch.equal(found, projector(gradients))
    assert error(found[ends], sjlt(gradients[ends].cpu().double(), projector.tables(), 4096)) < 1e-6


@gpu
def test_calls_follow_the_current_stream_and_do_not_wait_for_it():
    projector = FactGraSS(24, 40, 256, bias=True)
    inputs, gradients = randn(3, 10, 24), randn(3, 10, 40)
    wanted = projected(projector, whole(2 * inputs, gradients))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = projector(inputs.mul_(1), gradients)
        torch.cuda._sleep(1_000_000_000)
        inputs.mul_(2)
        for _ in range(100):
            projector(inputs, gradients, out)
        assert not torch.cuda.current_stream().query()
        assert error(out, wanted) < 1e-6


@gpu
@pytest.mark.parametrize("kind", [FactGraSS, LoGra])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_call_that_starts_early_waits_for_the_one_before(kind, dtype):
    projector = kind(256, 256, 4096)
    gradients = torch.randn(6, 16, 256, dtype=dtype, device="cuda") / 64

    def chain(after_each):
        rows = torch.full((20, 6, 4096), torch.nan, dtype=dtype, device="cuda")
        rows[0] = gradients.flatten(1)
        torch.cuda._sleep(50_000_000)
        for row, following in itertools.pairwise(rows):
            projector(row.view(6, 16, 256), gradients, following)
            after_each()
        return rows

    wanted = chain(torch.cuda.synchronize)
    assert wanted[-1].any()
    assert torch.equal(chain(lambda: None), wanted)


@gpu
@pytest.mark.parametrize("allocator", ["native", "kintsu", "plain"])
def test_a_capture_survives_all_that_is_done_with_a_projector(allocator):
    program = Path(__file__).with_name("projector_in_graph.py")
    subprocess.run([sys.executable, program, allocator], check=True, timeout=600)


@pytest.mark.parametrize("kind", [FactGraSS, LoGra])
def test_the_largest_float_counts_for_nothing_beside_a_gradient_of_zero(kind):
    projector = kind(1, 8, 4, kept_inputs=1, device=DEVICE)
    inputs, gradients = torch.ones(1, 2, 1, device=DEVICE), torch.randn(1, 2, 8, device=DEVICE)
    gradients[0, 1] = 0
    wanted = projector(inputs, gradients)
    inputs[0, 1] = torch.finfo().min
    assert torch.equal(projector(inputs, gradients), wanted)
