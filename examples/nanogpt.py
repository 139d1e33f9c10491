"""A small character-level GPT, with gradient accumulation, mixed precision, DDP, evaluation and checkpoints.

    python examples/nanogpt.py
    torchrun --nproc-per-node 2 examples/nanogpt.py
    torchrun --nproc-per-node 2 examples/nanogpt.py --checkpoint gpt.pt     # again, and it resumes the same run

It learns the text of Python's own help pages unless given `--text`, so nothing is downloaded.
"""

import argparse
import contextlib
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist

# Left to the optimizer to import, it would keep the process group alive, whose threads can then abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn import functional

import observer

VOCABULARY = 256
WARMUP_STEPS = 20


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, layers, width, heads, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, x, y):
        hidden = self.tokens(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        logits = self.head(self.norm(self.blocks(hidden)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), y.flatten())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sizes = {"steps": 300, "layers": 2, "width": 64, "heads": 4, "context": 64, "batch": 8, "accumulation": 2}
    for name, default in {**sizes, "eval-every": 25, "eval-batches": 4, "patience": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: bfloat16 on a GPU")
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--checkpoint", type=Path, help="saved at each new best, and resumed from if it exists")
    return parser.parse_args()


def load_text(path):
    text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return data.tensor_split([len(data) * 9 // 10])


def batch_of(data, args, device, *position):
    """A batch depends on its position alone, so a resumed run sees the data that an unbroken one would."""
    generator = torch.Generator().manual_seed(hash(position) % 2**32)
    starts = torch.randint(len(data) - args.context, (args.batch, 1), generator=generator)
    rows = data[starts + torch.arange(args.context + 1)].long().to(device, non_blocking=True)
    return rows[:, :-1], rows[:, 1:]


def mean_over_ranks(value):
    if dist.is_initialized():
        dist.all_reduce(value)
        value /= dist.get_world_size()
    return value


def save(path, checkpoint):
    partial = path.with_name(path.name + ".partial")
    torch.save(checkpoint, partial)
    partial.replace(path)


def train(args, device):
    training, validation = load_text(args.text)
    dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    torch.manual_seed(0)
    gpt = GPT(args.layers, args.width, args.heads, args.context).to(device)
    optimizer = torch.optim.AdamW(gpt.parameters(), args.lr)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    parts = {"model": gpt, "optimizer": optimizer, "scaler": scaler}
    state = None
    if args.checkpoint and args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        state = checkpoint["run"]
    model = nn.parallel.DistributedDataParallel(gpt) if dist.is_initialized() else gpt

    # Every rank opens the run. They find the same id from the launch, or from the checkpoint.
    objective = observer.Objective("val_loss", patience=args.patience)
    with observer.Run("nanogpt", config=args, objective=objective, state=state) as run:
        run.watch(model, optimizer, scaler=scaler)
        for number in range(state["step"] if state else 0, args.steps):
            with run.step(items=args.batch * args.context * args.accumulation):
                lr = args.lr * min((number + 1) / WARMUP_STEPS, math.sqrt(WARMUP_STEPS / (number + 1)))
                optimizer.param_groups[0]["lr"] = lr
                total = 0
                for part in range(args.accumulation):
                    with run.input():
                        x, y = batch_of(training, args, device, number, part, run.rank)
                    reduces = model is gpt or part == args.accumulation - 1
                    with contextlib.nullcontext() if reduces else model.no_sync():
                        with autocast:
                            loss = model(x, y) / args.accumulation
                        scaler.scale(loss).backward()
                    total += loss.detach()
                with run.operator("clip_gradients"):
                    scaler.unscale_(optimizer)
                    norm = nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                run.log({"loss": total, "gradient_norm": norm, "lr": lr})

            if (number + 1) % args.eval_every and number + 1 < args.steps:
                continue
            with run.timer("evaluation"), torch.no_grad(), autocast:
                batches = (batch_of(validation, args, device, n, run.rank) for n in range(args.eval_batches))
                run.log({"val_loss": mean_over_ranks(torch.stack([gpt(x, y) for x, y in batches]).mean())})
            if run.improved and args.checkpoint and run.rank == 0:
                with run.timer("checkpoint"):
                    states = {name: part.state_dict() for name, part in parts.items()}
                    save(args.checkpoint, {**states, "run": run.state_dict()})
            # `should_stop` knows this process only. A rank that left alone would hang the others, so they vote.
            if mean_over_ranks(torch.tensor(float(run.should_stop), device=device)) > 0:
                break


def main():
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(args, device)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
