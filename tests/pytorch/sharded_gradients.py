"""One of two gloo ranks. It trains a step under DDP and one under FSDP2, and prints PyTorch's own figures."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import observer
from tests.pytorch.parts import OPERATOR_STEPS


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def train(kind, rank):
    torch.manual_seed(0)
    # The last layer has one row, so one rank's shard of it is empty.
    model = wrapped = nn.Sequential(nn.Linear(8, 15), nn.ReLU(), nn.Linear(15, 1))
    if kind == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(rank + 1)
    with observer.Run(id=kind, rank=rank, world_size=2, sampling=OPERATOR_STEPS, quiet=True) as run:
        run.watch(wrapped, optimizer)
        with run.step():
            wrapped(torch.randn(2, 8)).square().mean().backward()
            before = {name: (whole(each), whole(each.grad)) for name, each in model.named_parameters()}
            total_norm = whole(nn.utils.clip_grad_norm_(model.parameters(), 0.01)).item()
            optimizer.step()
    layers = {}
    for name, parameter in model.named_parameters():
        weights, gradient = before[name]
        ratio = (whole(parameter) - weights).norm() / weights.norm()
        figures = weights.numel(), gradient.norm(), weights.norm(), ratio, (gradient == 0).sum()
        layers[name] = [float(each) for each in figures]
    return {"total_norm": total_norm, "layers": layers}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    print(json.dumps({kind: train(kind, dist.get_rank()) for kind in ("ddp", "fsdp")}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads outlive the group, and now and then abort an interpreter that is shutting down.
    os._exit(0)
