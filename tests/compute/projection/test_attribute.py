"""The one call, the samples' ids, and the checks of quality."""

import json
import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from projection_kit import DEVICE, read_store
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

from kintsu.attribution import _resumable, attribute, cache_gradients, lds, sample_ids, score

COUNT = 40


def make(device=DEVICE):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 10)).to(device).eval()
    return model, TensorDataset(torch.randn(COUNT, 16), torch.randint(10, (COUNT,)))


class Loss:
    """Counts the samples whose gradients are taken, and can end the job after some."""

    def __init__(self, most=None, end=None):
        self.samples, self.most, self.end = 0, most, end

    def __call__(self, model, batch):
        self.samples += len(batch[0]) * torch.is_grad_enabled()
        if self.most is not None and self.samples > self.most:
            self.end()
        inputs, labels = (each.to(model[0].weight.device) for each in batch[:2])
        return nn.functional.cross_entropy(model(inputs), labels, reduction="none")


def ask(folder, model, data, loss=None, **options):
    options = {"batch_size": 4, "top": 2, "width": 256, "progress": False} | options
    found = attribute(model, data, [data[7], data[33]], folder, loss=loss or Loss(), **options)
    return [matches[0].index for matches in found]


def test_the_store_is_that_of_cache_gradients_and_is_reused(tmp_path, capsys):
    model, data = make()
    loss = Loss()
    assert ask(tmp_path / "one", model, data, loss, progress=True) == [7, 33]
    assert "Gradients: 100%" in capsys.readouterr().err
    assert ask(tmp_path / "one", model, data, loss, batch_size=5) == [7, 33]
    assert loss.samples == COUNT + 2 * 2
    cache_gradients(model, DataLoader(data, 4), tmp_path / "two", Loss(), width=256)
    one, two = read_store(tmp_path / "one"), read_store(tmp_path / "two")
    assert one[0] == two[0]
    assert torch.equal(one[1], two[1])
    with pytest.raises(FileExistsError, match="made in another way"):
        ask(tmp_path / "two", model, data)


@pytest.mark.parametrize("change", ["weight", "sample", "order", "loss", "seed"])
def test_rows_of_anything_else_are_never_reused(tmp_path, change):
    model, data = make()
    ask(tmp_path / "store", model, data)
    loss = Loss()
    with torch.no_grad():
        model[2].weight[3, 5] += 1e-6 * (change == "weight")
    data.tensors[0][21, 3] += change == "sample"
    if change == "order":
        data = TensorDataset(*(torch.cat([t[:-2], t[-2:].flip(0)]) for t in data.tensors))
    used = (lambda *pair: 2 * loss(*pair)) if change == "loss" else loss
    ask(tmp_path / "store", model, data, used, seed=int(change == "seed"))
    assert loss.samples == COUNT + 2


def test_a_store_that_was_overwritten_by_hand_is_not_reused(tmp_path):
    model, data = make()
    ask(tmp_path / "store", model, data)
    backwards = DataLoader(data, 4, sampler=range(COUNT)[::-1])
    cache_gradients(model, backwards, tmp_path / "store", Loss(), width=256, overwrite=True)
    with pytest.raises(FileExistsError, match="made in another way"):
        ask(tmp_path / "store", model, data)


@pytest.mark.parametrize("spoiled", [8, COUNT])
def test_a_batch_that_could_not_be_written_stops_the_call_and_is_made_again(tmp_path, spoiled):
    model, data = make()
    loss = Loss()

    def once_infinite(*pair):
        return loss(*pair) * (torch.inf if loss.samples == spoiled else 1)

    with pytest.raises(ValueError, match=f"row {spoiled - 4} has .* not finite"):
        ask(tmp_path / "store", model, data, once_infinite)
    again = Loss()
    assert ask(tmp_path / "store", model, data, again) == [7, 33]
    assert again.samples == COUNT - (spoiled - 4) + 2
    ask(tmp_path / "whole", model, data)
    assert torch.equal(read_store(tmp_path / "store")[1], read_store(tmp_path / "whole")[1])


def be_killed(folder):
    def end():
        while "[[0, 12]]\n" not in (note.read_text() for note in folder.glob("done-*.json")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    _resumable.SECONDS_BETWEEN_NOTES = 0
    ask(folder, *make("cpu"), Loss(12, end))


def be_a_rank(rank, folder, most):
    def fail():
        raise KeyError("a bad sample")

    torch.distributed.init_process_group("gloo", f"file://{folder}/{most}", rank=rank, world_size=2)
    loss = Loss(most if rank else None, fail)
    try:
        answer = ask(folder / "store", *make("cpu"), loss)
    except (KeyError, RuntimeError) as error:
        answer = str(error)
    (folder / f"{rank}.json").write_text(json.dumps([answer, loss.samples]))
    torch.distributed.destroy_process_group()


def be_both_jobs(rank, folder):
    be_a_rank(rank, folder, 4)
    (folder / f"{rank}.json").rename(folder / f"failed-{rank}.json")
    be_a_rank(rank, folder, None)


def test_a_killed_job_goes_on_over_two_ranks_and_again_after_one_fails(tmp_path):
    def run(*jobs):
        context = multiprocessing.get_context("spawn")
        processes = [context.Process(target=job, args=words) for job, *words in jobs]
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
        return [process.exitcode for process in processes]

    def answer(name):
        return json.loads((tmp_path / f"{name}.json").read_text())

    assert run((be_killed, tmp_path / "store")) == [-signal.SIGKILL]
    assert not (tmp_path / "store/store.json").exists()
    assert run(*((be_both_jobs, rank, tmp_path) for rank in (0, 1))) == [0, 0]
    assert answer("failed-0") == ["kintsu: rank 1 failed: 'a bad sample'", 12]
    # Of 40 rows, 12 came before the kill, and 12 and 4 before the failure. Rank 0 has the queries.
    assert (answer(0), answer(1)) == ([[7, 33], 4 + 2], [[7, 33], 8])
    ask(tmp_path / "whole", *make("cpu"))
    assert torch.equal(read_store(tmp_path / "store")[1], read_store(tmp_path / "whole")[1])


def test_texts_in_each_form_give_their_samples(tmp_path, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(300)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).eval()
    lines = [[f"w{i}" for i in torch.randint(300, (6 + n % 5,))] for n in range(30)]
    data = [" ".join(line) for line in lines]
    wanted = [data[4], data[9], data[20]]
    data[9] = {"text": data[9], "source": "a book"}
    data[20] = dict(tokenizer(data[20], return_token_type_ids=False))
    queries = [(" ".join(lines[n][:2]), " " + " ".join(lines[n][2:6])) for n in (4, 9, 20)]
    options = {"top": 1, "width": 1024, "progress": False}
    found = attribute(model, [*data, ""], queries, tmp_path / "s", tokenizer=tokenizer, **options)
    assert [best.text for (best,) in found] == wanted
    assert found[1][0].sample["source"] == "a book"
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    (example,) = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    names = {"model": model, "texts": data, "tokenizer": tokenizer}
    names["prompt"], names["completion"] = queries[0]
    monkeypatch.chdir(tmp_path)
    exec(example, names)
    assert names["matches"][0][0].index == 4
    with pytest.raises(ValueError, match="pass tokenizer="):
        attribute(model, data, queries, tmp_path / "s")
    with pytest.raises(ValueError, match="must each be a list"):
        attribute(model, data, "w1 w2", tmp_path / "s", tokenizer=tokenizer)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "batch_size": None},
        {"sampler": SubsetRandomSampler(range(COUNT))},
        {"sampler": DistributedSampler(range(COUNT), 2, 0)},
    ],
)
def test_a_shuffled_loader_without_ids_is_refused(tmp_path, options):
    model, data = make()
    with pytest.raises(ValueError, match="the loader shuffles"):
        cache_gradients(model, DataLoader(data, **options), tmp_path, Loss())


@pytest.mark.parametrize(
    "name", [lambda numbers: numbers, lambda n: [f"é,\n{i}" for i in n.tolist()]]
)
def test_with_ids_a_shuffled_loader_names_the_right_samples(tmp_path, name):
    model, data = make()
    data = TensorDataset(*data.tensors, torch.arange(COUNT))
    train, options = tmp_path / "train", {"loss": Loss(), "width": 256, "overwrite": True}
    cache_gradients(model, DataLoader(data, 7, True), train, ids=lambda b: name(b[2]), **options)
    cache_gradients(model, [data[5:8]], tmp_path / "queries", **options)
    best = score(train, tmp_path / "queries", top=1, device=DEVICE)
    assert best["id"][:, 0].tolist() == list(name(torch.arange(5, 8)))
    assert [sample_ids(train)[row] for row in best["row"][:, 0]] == best["id"][:, 0].tolist()
    with pytest.raises(ValueError, match="7 rows would have 1 ids"):
        cache_gradients(model, DataLoader(data, 7), train, ids=lambda _: [0], **options)
    cache_gradients(model, DataLoader(data, 7), train, **options)
    assert sample_ids(train) is None


def test_the_datamodeling_score_is_the_mean_rank_correlation():
    scores = np.array([[1.0, 1, 1], [2, 2, 2], [4, 4, 4], [8, 8, 8]])
    numbers = [[0, 1], [0, 2], [1, 3], [2, 3]]
    masks = [np.isin(range(4), each) for each in numbers]
    # The first query is predicted perfectly, the second has a tie, and the third never changes.
    losses = torch.tensor([[9.0, 3, 1], [5, 3, 1], [4, 2, 1], [-7, 1, 1]])
    for subsets in (numbers, masks, torch.tensor(np.array(masks)).float()):
        assert lds(scores, subsets, losses) == pytest.approx((1 + 0.9**0.5) / 3)
    with pytest.raises(ValueError, match=r"losses of shape \(3, 4\)"):
        lds(scores, numbers, losses.T)
    with pytest.raises(ValueError, match="neither a mask"):
        lds(scores, [*numbers[:3], [2, 4]], losses)
