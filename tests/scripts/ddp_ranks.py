"""Under torchrun: one run for each way of being slow, and one that only rank 0 opens."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

import observer

STEPS, WORK_S, DELAY_S = 24, 0.01, 0.04
FIXED = observer.Sampling(1, operator_ratio=2, skip_iters=2, seed=0)


class Work(nn.Module):
    """Sleeps, so that the machine's load changes little."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return x


def train(name, slow_rank, where, sampling):
    delays = {where: DELAY_S if dist.get_rank() == slow_rank else 0}
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), Work(WORK_S + delays.get("compute", 0))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loader():
        for _ in range(STEPS):
            time.sleep(delays.get("input", 0))
            yield torch.randn(4, 8)

    with observer.Run("ddp", name=name, sampling=sampling, quiet=True) as run:
        run.watch(model, optimizer)
        for batch in run.steps(loader()):
            model(batch).square().mean().backward()
            optimizer.step()


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with observer.Run("ddp", name="alone", quiet=True) as alone:
        alone.log({"loss": 1.0})
train("even", None, None, FIXED)
train("compute", 1, "compute", FIXED)
train("input", 0, "input", FIXED)
dist.destroy_process_group()
# Gloo's threads outlive the group, and now and then abort an interpreter that is shutting down.
os._exit(0)
