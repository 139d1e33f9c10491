"""One of two gloo ranks. It prints, for each case, its median wait and whether watching changed the weights."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import observer
from observer.events import Metrics
from tests.pytorch.parts import OPERATOR_STEPS, Slow, by_name, mlp, profiles, sgd, total

DELAY_S = 0.08


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled_ddp(model):
    torch._dynamo.reset()
    return torch.compile(DistributedDataParallel(model), backend="eager")


def train(wrap, late_in, watch):
    torch.manual_seed(0)
    delay_s = DELAY_S if watch and dist.get_rank() == 1 else 0
    last = Slow(late_in, delay_s) if late_in != "input" else nn.BatchNorm1d(8)
    model = nn.Sequential(mlp(), last)
    wrapped = wrap(model)
    optimizer, memory = sgd(model), observer.MemoryReporter()
    with observer.Run(sampling=OPERATOR_STEPS, reporters=[memory], quiet=True) as run:
        if watch:
            run.watch(wrapped if watch == "wrapper" else model, optimizer)
        for number in range(5):
            # Compiled on a step with nothing attached, so that anything of ours that Dynamo saw would recompile.
            run.sampling = OPERATOR_STEPS if number else observer.Sampling(0)
            with run.step(), torch._dynamo.config.patch(error_on_recompile=number > 1 and wrap is compiled_ddp):
                with run.input():
                    time.sleep(delay_s if late_in == "input" else 0)
                optimizer.zero_grad()
                total(wrapped(torch.randn(4, 8) + dist.get_rank())).backward()
                run.log({"norm": nn.utils.clip_grad_norm_(model.parameters(), 1.0)})
                optimizer.step()
        sampled = profiles(run, memory)
    weights = [getattr(each, "_local_tensor", each).tolist() for each in model.parameters()]
    return weights, sampled, [event.values["norm"] for event in memory.of_type(Metrics)]


def report(wrap, late_in, watch):
    expected, _, _ = train(wrap, late_in, None)
    weights, sampled, norms = train(wrap, late_in, watch)
    return {
        "wait_s": statistics.median(profile.phases["wait"] for profile in sampled),
        "identical": weights == expected,
        "operators": {f"{name} {phase}": each.type for (name, phase), each in by_name(sampled[-1]).items()},
        "norms": norms,
    }


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    cases = {
        "ddp": report(DistributedDataParallel, "backward", "wrapper"),
        "ddp, inner model watched": report(DistributedDataParallel, "forward", "inner"),
        "ddp, late input and buffers": report(DistributedDataParallel, "input", "inner"),
        "fsdp": report(shard, "backward", "wrapper"),
        "fsdp, late input": report(shard, "input", "wrapper"),
        "compiled ddp": report(compiled_ddp, "input", "wrapper"),
    }
    print(json.dumps(cases), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads outlive the group, and now and then abort an interpreter that is shutting down.
    os._exit(0)
