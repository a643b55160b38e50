"""The PyTorch jobs behind the traces: real model classes, with random weights and data.

Runs one job on the GPU, and prints PyTorch's own memory figures as a JSON line. Each job imports
what only it needs: transformers, peft, torchvision or torch_geometric.
"""

import argparse
import json
import lzma
import os
import random
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], torch.Tensor]  # Gives the loss, or another small result.
Shape = Callable[[], tuple[int, ...]]
Job = Callable[[], Step]

DEV = "cuda"
JOBS: dict[str, tuple[Job, int]] = {}
# Nothing else asks for this size, so such a request marks a step in PyTorch's history.
MARK_BYTES = 331


def job(steps: int) -> Callable[[Job], Job]:
    def add(build: Job) -> Job:
        JOBS[build.__name__] = (build, steps)
        return build

    return add


def lm_trainer(
    model: nn.Module, shape: Shape, vocab: int, params: list[nn.Parameter] | None = None
) -> Step:
    opt = torch.optim.AdamW(params or model.parameters(), lr=1e-5)
    model.train()

    def step() -> torch.Tensor:
        ids = torch.randint(0, vocab, shape(), device=DEV)
        with torch.autocast(DEV, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    return step


def gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEV):
        return GPT2LMHeadModel(GPT2Config(use_cache=False))


def llama(layers: int = 16) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    cfg = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=32000,
    )
    with torch.device(DEV):
        return LlamaForCausalLM(cfg).to(torch.bfloat16)


@job(12)
def gpt2_fixed() -> Step:
    return lm_trainer(gpt2(), lambda: (8, 1024), 50257)


@job(60)
def gpt2_varlen() -> Step:
    return lm_trainer(gpt2(), lambda: (8, random.randint(64, 1024)), 50257)


@job(30)
def llama_lora_recompute() -> Step:
    from peft import LoraConfig, get_peft_model

    base = llama()
    base.config.use_cache = False
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model = get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return lm_trainer(
        model,
        lambda: (4, random.randint(128, 2048)),
        32000,
        [p for p in model.parameters() if p.requires_grad],
    )


@job(12)
def llama_generate() -> Step:
    model = llama(6).eval()

    def step() -> torch.Tensor:
        ids = torch.randint(3, 32000, (random.randint(4, 48), random.randint(64, 1500)), device=DEV)
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=24,
            min_new_tokens=24,
            do_sample=False,
            pad_token_id=0,
        )[:, -1]

    return step


@job(150)
def lstm_varlen() -> Step:
    emb = nn.Embedding(20000, 512).to(DEV)
    rnn = nn.LSTM(512, 1024, 3, batch_first=True).to(DEV)
    head = nn.Linear(1024, 20000).to(DEV)
    opt = torch.optim.Adam([*emb.parameters(), *rnn.parameters(), *head.parameters()])
    held = {}

    def step() -> torch.Tensor:
        length = min(400, int(random.lognormvariate(4.5, 0.6)) + 8)
        ids = torch.randint(0, 20000, (48, length), device=DEV)
        out = head(rnn(emb(ids))[0])
        loss = F.cross_entropy(out.flatten(0, 1), ids.flatten())
        loss.backward()
        opt.step()
        opt.zero_grad()
        held["outputs"] = out.detach()  # The last step's outputs live through this one.
        return loss.detach()

    return step


def image_trainer(model: nn.Module, shape: Shape) -> Step:
    opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step() -> torch.Tensor:
        x = torch.randn(shape(), device=DEV)
        with torch.autocast(DEV, torch.bfloat16):
            loss = F.cross_entropy(model(x), torch.zeros(len(x), dtype=torch.long, device=DEV))
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    return step


@job(12)
def resnet50_fixed() -> Step:
    import torchvision

    return image_trainer(torchvision.models.resnet50().to(DEV), lambda: (128, 3, 224, 224))


@job(24)
def convnext_multiscale() -> Step:
    import torchvision

    return image_trainer(
        torchvision.models.convnext_tiny().to(DEV),
        lambda: (48, 3, *[random.choice([160, 224, 288, 352])] * 2),
    )


@job(120)
def gnn_varsize() -> Step:
    from torch_geometric.nn import GAT

    model = GAT(128, 256, 4, 40, heads=4).to(DEV)
    opt = torch.optim.Adam(model.parameters())

    def step() -> torch.Tensor:
        n = random.randint(5000, 90000)
        out = model(
            torch.randn(n, 128, device=DEV),
            torch.randint(0, n, (2, n * random.randint(4, 14)), device=DEV),
        )
        loss = out.square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    return step


@job(100)
def attribution_chunks() -> Step:
    dim = 224 * 1024
    test = torch.randn(256, dim).pin_memory()
    held = {}

    def step() -> torch.Tensor:
        held["chunk"] = torch.empty(
            random.randint(200, 1400), dim, dtype=torch.bfloat16, device=DEV
        ).to(torch.float32)
        for start in range(0, 256, 32):
            held["batch"] = test[start : start + 32].to(DEV)
            held["scores"] = held["chunk"] @ held["batch"].t()
            held["scores"].cpu()
        # The chunk is never written, so only the shape of the scores is certain.
        return torch.tensor(held["scores"].shape)

    return step


@job(80)
def bert_serving_streams() -> Step:
    from transformers import BertConfig, BertModel

    with torch.device(DEV):
        model = BertModel(BertConfig(num_hidden_layers=6)).half().eval()
    streams = [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()

    def step() -> torch.Tensor:
        stream = random.choice(streams)
        with torch.cuda.stream(stream), torch.no_grad():
            shape = (random.randint(8, 256), random.choice([128, 256, 512]))
            return model(torch.randint(0, 30000, shape, device=DEV)).pooler_output.cpu()

    return step


@job(24)
def t5_varlen() -> Step:
    from transformers import T5Config, T5ForConditionalGeneration

    with torch.device(DEV):
        model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, use_cache=False))
    return lm_trainer(model, lambda: (16, random.randint(32, 512)), 32128)


@job(24)
def moe_train() -> Step:
    from transformers import MixtralConfig, MixtralForCausalLM

    with torch.device(DEV):
        model = MixtralForCausalLM(
            MixtralConfig(
                hidden_size=1024,
                intermediate_size=2816,
                num_hidden_layers=4,
                num_attention_heads=16,
                num_key_value_heads=4,
                use_cache=False,
            )
        ).to(torch.bfloat16)
    return lm_trainer(model, lambda: (8, random.randint(256, 1536)), 32000)


def write_trace(path: str) -> int:
    """Turn PyTorch's history into a text trace, and return the number of events."""
    live: dict[int, int] = {}
    streams: dict[int, int] = {}
    count, lines = 0, []
    for e in torch.cuda.memory._snapshot()["device_traces"][0]:
        if e["action"] == "alloc" and e["size"] == MARK_BYTES:
            lines.append("g")
        elif e["action"] == "alloc":
            live[e["addr"]] = count
            lines.append(f"a {count} {e['size']} {streams.setdefault(e['stream'], len(streams))}")
            count += 1
        elif e["action"] == "free_requested" and e["addr"] in live:
            lines.append(f"f {live.pop(e['addr'])}")
    with lzma.open(path, "wt", preset=4) as f:
        f.write("\n".join(lines) + "\n")
    return len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("--record", metavar="FILE", help="also write the trace, compressed with xz")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    if args.record:
        torch.cuda.memory._record_memory_history(
            context=None, stacks="python", max_entries=5_000_000
        )
    make, steps = JOBS[args.name]
    step, times, calls = make(), [], []
    for _ in range(steps):
        torch.empty(MARK_BYTES, dtype=torch.uint8, device=DEV)
        t0 = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - t0)
        calls.append(torch.cuda.memory_stats().get("num_device_alloc", 0))
    s = torch.cuda.memory_stats()
    row = {
        "job": args.name,
        "seed": args.seed,
        "conf": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""),
        "requested": s["requested_bytes.all.peak"],
        "allocated": s["allocated_bytes.all.peak"],
        "reserved": s["reserved_bytes.all.peak"],
        "retries": s["num_alloc_retries"],
        "late_device_allocs": calls[-1] - calls[steps // 2],
        "seconds": round(sum(times[2:]), 3),
    }
    if args.record:
        row["events"] = write_trace(args.record)
    print(json.dumps(row))


if __name__ == "__main__":
    main()
