"""Training loops that each leak in another way, and the same loops without the mistake.

Each loop takes `keep`, a list that outlives it as a global would, and leaves its mistake there.
"""

import functools
import mmap
import random

import torch
from torch import nn

STEPS, ROWS, WIDTH = 40, 256, 512


class Run:
    def __init__(self):
        self.model = nn.Sequential(
            nn.Linear(WIDTH, WIDTH, False), nn.ReLU(), nn.Linear(WIDTH, WIDTH, False)
        ).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def forward(self):
        return self.model(torch.ones(ROWS, WIDTH, device="cuda"))

    def finish(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, count=STEPS):
        """The caller has each step's output before the backward pass."""
        for number in range(count):
            output = self.forward()
            yield number, output
            self.finish(output.square().sum())
            del output

    def train(self, count=STEPS):
        for _ in self.steps(count):
            pass

    def evaluate(self):
        return self.forward().sum()


def outputs_in_a_list(keep):
    for _, output in Run().steps():
        keep.append(output.detach())


def outputs_in_a_dict(keep):
    keep.append({})
    for number, output in Run().steps():
        keep[0][f"step {number}"] = {"logits": output.detach().clone()}


def a_forward_hook(keep):
    run, seen = Run(), []
    run.model[1].register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    keep.append(run.model[1])
    run.train()


def closures(keep):
    for _, output in Run().steps():
        keep.append((lambda kept: lambda: kept.mean())(output.detach()))


def a_cache(keep):
    mask_for = functools.cache(lambda _: torch.ones(ROWS, WIDTH, device="cuda"))
    keep.append(mask_for)
    for number, _ in Run().steps():
        mask_for(number)


def exceptions(keep):
    """Each error also keeps this frame, with whatever it has at its end."""

    def check(output):
        scaled = output.detach() * 2
        raise ValueError(scaled.shape)

    def attempt(output):
        try:
            check(output)
        except ValueError as error:
            return error.with_traceback(error.__traceback__.tb_next)

    run = Run()
    for _ in run.steps():
        keep.append(attempt(torch.ones(ROWS, WIDTH, device="cuda")))
    del run, _


def cycles(_):
    class Batch:
        def __init__(self, output):
            self.output, self.myself = output.detach(), self

    for _, output in Run().steps():
        Batch(output)


def a_loss_that_gets_no_backward_pass(keep):
    run = Run()
    for _ in run.steps():
        keep.append(run.evaluate())


def one_tensor_that_grows(keep):
    keep.append(torch.empty(0, WIDTH, device="cuda"))
    for _, output in Run().steps():
        keep[0] = torch.cat([keep[0], output.detach()])


def _runs(keep, count):
    for number in range(count):
        run = Run()
        run.train(20)
        if number < count - 1 and keep is not None:
            keep.append({"evaluate": run.evaluate})
        del run


def a_kept_run(keep):
    _runs(keep, 2)


def three_kept_runs(keep):
    _runs(keep, 4)


def a_sum_of_losses(keep):
    run = Run()
    keep.append(0)
    for _ in range(4 * STEPS):
        loss = run.evaluate()
        run.finish(loss)
        keep[0] += loss


def _on_the_host():
    """A tensor of 1 MiB. With malloc it might lie in pages that earlier tests have left."""
    return torch.frombuffer(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)


def results_on_the_host(keep):
    for _ in Run().steps(4 * STEPS):
        keep.append(_on_the_host())


def one_run(_):
    Run().train(4 * STEPS)


def runs_that_are_dropped(_):
    _runs(None, 3)


def a_window_of_outputs(keep):
    for _, output in Run().steps():
        keep[:] = [*keep[-5:], output.detach()]


def a_recurrent_model(_):
    run = Run()
    for step in range(STEPS):
        state = torch.ones(1, WIDTH, device="cuda")
        for _ in range(STEPS + step):
            state = run.model(state)
        loss = state.sum()
        run.finish(loss)


def results_on_the_host_with_new_shapes(keep):
    for step, _ in Run().steps(4 * STEPS):
        torch.empty(step + 1, WIDTH, device="cuda")
        keep.append(_on_the_host())


def a_pool_with_replacement(keep):
    dice = random.Random(0)
    keep += [torch.empty(1 << 18, device="cuda") for _ in range(STEPS)]
    for _ in Run().steps(4 * STEPS):
        keep[dice.randrange(STEPS)] = torch.empty(1 << 18, device="cuda")
