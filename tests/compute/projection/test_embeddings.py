"""The embeddings' part of the scores of `attribute`."""

import numpy as np
import pytest
import torch
import transformers
from projection_kit import DEVICE

from kintsu.attribution import (
    _embeddings,
    attribute,
    cache_gradients,
    next_token_loss,
    score,
    width_agreement,
)

VOCABULARY, COUNT = 60, 30


def make(size=16):
    """Up to a size of 16, the records are exact but for their rounding."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 12, "n_embd": size, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": torch.randint(VOCABULARY - 5, (1 + n % 9,))} for n in range(COUNT)]
    queries = [{"input_ids": torch.randint(VOCABULARY, (n,))} for n in (4, 8, 12)]
    queries[1]["labels"] = queries[1]["input_ids"].masked_fill(torch.arange(8) < 5, -100)
    data[3]["attention_mask"] = torch.ones(4, dtype=torch.bfloat16)
    return transformers.GPT2LMHeadModel(config).to(DEVICE).eval(), data, queries


def ask(folder, model, data, queries, **options):
    """All the scores, as [samples, queries]."""
    options = {"top": COUNT, "width": 64, "loss": next_token_loss, "batch_size": 7} | options
    found = attribute(model, data, queries, folder, progress=False, **options)
    assert all(
        [m.score for m in each] == sorted((m.score for m in each), reverse=True) for each in found
    )
    return np.array([[m.score for m in sorted(each, key=lambda m: m.index)] for each in found]).T


def linear_part(folder, model, data, queries):
    for name, items in (("train", data), ("queries", queries)):
        batches = [{key: value[None] for key, value in each.items()} for each in items]
        cache_gradients(model, batches, folder / name, width=64)
    return score(folder / "train", folder / "queries", device=DEVICE)


def by_autograd(model, sample):
    """For each embedding, (token, gradient) at each position."""
    ids = sample["input_ids"].to(DEVICE)
    labels = sample.get("labels", ids)[1:].to(DEVICE)
    embedded = model.transformer.wte(ids).detach().requires_grad_()
    hidden = model.transformer(inputs_embeds=embedded[None])[0][0, :-1]
    logits = model.lm_head(hidden)
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    at_input, at_logits = torch.autograd.grad(loss, [embedded, logits])
    outputs = [
        (y, g[y] * h)
        for y, g, h in zip(labels.tolist(), at_logits, hidden.detach(), strict=True)
        if y >= 0
    ]
    return list(zip(ids.tolist(), at_input, strict=True)), outputs


def embeddings_part(model, data, queries):
    total = torch.zeros(len(data), len(queries), dtype=torch.float64)
    found = [by_autograd(model, each) for each in (*data, *queries)]
    for side, weight in enumerate(_embeddings.WEIGHTS):
        rows = torch.zeros(len(found), VOCABULARY, 16, dtype=torch.float64)
        squares = torch.zeros(VOCABULARY, dtype=torch.float64)
        for number, each in enumerate(found):
            for token, gradient in each[side]:
                rows[number, token] += gradient.cpu()
                squares[token] += gradient.square().sum().cpu() * (number < len(data))
        fisher = (squares + 0.1 * squares[squares > 0].median()) / (len(data) * weight)
        whitening = torch.eye(16, dtype=torch.float64)
        if side == 0:
            each = torch.stack([g for one in found[: len(data)] for _, g in one[0]]).double().cpu()
            mean = each.square().sum() / _embeddings.WIDTHS[0]
            whitening = torch.inverse(each.T @ each / mean + 0.1 * whitening)
        train, asked = rows.split(len(data))
        total += torch.einsum("ntd,qtd,t->nq", train, asked @ whitening, 1 / fisher)
    return total.numpy()


@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_scores_are_the_layers_and_the_embeddings(tmp_path, monkeypatch, in_pieces):
    if in_pieces:
        for name, size in (("RECORDS_AT_ONCE", 8), ("SCORES_AT_ONCE", 6), ("TILE", 3)):
            monkeypatch.setattr(_embeddings, name, size)
    job = make()
    wanted = embeddings_part(*job)
    found = ask(tmp_path / "store", *job) - linear_part(tmp_path, *job)
    assert np.abs(found - wanted).max() < 0.01 * np.abs(wanted).max()


@pytest.mark.parametrize("why", ["layers", "frozen", "loss"])
def test_they_are_left_out_if_they_do_not_train_or_are_not_asked_for(tmp_path, why):
    job = make()
    ask(tmp_path / "store", *job)
    job[0].lm_head.weight.requires_grad_(why != "frozen")
    options = {"layers": {"layers": "*"}, "loss": {"loss": lambda *pair: next_token_loss(*pair)}}
    found = ask(tmp_path / "store", *job, **options.get(why, {}))
    assert found == pytest.approx(linear_part(tmp_path, *job), rel=1e-2, abs=1e-2)
    assert not (tmp_path / "store/embeddings.bin").exists()


def test_the_records_of_a_call_that_failed_are_completed(tmp_path):
    model, *items = make(200)
    batches = []

    def count(*_):
        batches.extend([None] * torch.is_grad_enabled())
        if len(batches) == 3:
            raise KeyboardInterrupt

    with model.register_forward_hook(count):
        with pytest.raises(KeyboardInterrupt):
            ask(tmp_path / "resumed", model, *items)
        batches.append(None)
        resumed = ask(tmp_path / "resumed", model, *items)
    assert len(batches) == 4 + 3 + 1
    assert resumed == pytest.approx(ask(tmp_path / "whole", model, *items), rel=1e-3, abs=1e-3)


def test_the_callers_default_device_and_autocast_do_no_harm(tmp_path):
    job = make()
    plain = ask(tmp_path / "plain", *job)
    with torch.device("meta"), torch.autocast(job[0].device.type, torch.bfloat16):
        found = ask(tmp_path / "other", *job)
    assert np.corrcoef(plain.flatten(), found.flatten())[0, 1] > 0.99


def test_one_embedding_may_be_frozen(tmp_path):
    model, *items = make()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    parts = [ask(tmp_path / "both", model, *items) - linear_part(tmp_path / "all", model, *items)]
    for frozen in (model.transformer.wte, model.lm_head):
        model.requires_grad_(True)
        frozen.requires_grad_(False)
        folder = tmp_path / str(len(parts))
        parts.append(ask(folder / "one", model, *items) - linear_part(folder, model, *items))
    assert parts[0] == pytest.approx(parts[1] + parts[2], abs=1e-3 * np.abs(parts[0]).max())


def test_records_that_were_lost_are_made_again(tmp_path):
    job = make()
    first = ask(tmp_path, *job)
    (tmp_path / "embeddings.bin").unlink()
    assert ask(tmp_path, *job) == pytest.approx(first, rel=1e-3, abs=1e-3)


def test_folding_keeps_products_on_average():
    torch.manual_seed(0)
    one = torch.randn(2000, 300) + 1
    other = one + torch.randn(2000, 300)
    folds = [_embeddings.Fold(300, 128, seed) for seed in range(50)]
    mean = np.mean([(fold(one) * fold(other)).sum() / (one * other).sum() for fold in folds])
    assert mean == pytest.approx(1, abs=0.02)


def test_two_seeds_agree_more_at_a_larger_width():
    narrow, wide = (width_agreement(*make(), width=width) for width in (4, 1024))
    assert narrow < 0.5 < 0.8 < wide <= 1
    with pytest.raises(ValueError, match="at least 3"):
        width_agreement(*make(), samples=2)
