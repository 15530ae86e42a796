"""Ways to divide a job among ranks. Each writes the losses and the samples a step that it really had.

parallel.py DEVICE WAY
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

device, way = sys.argv[1:]
if device == "cuda":
    torch.cuda.set_device(0)
# NCCL does not let ranks share a card.
dist.init_process_group("nccl" if device == "cuda" and os.environ["WORLD_SIZE"] == "1" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device, (size,))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)
data, replicas = torch.randn(45 * 16, 8), 1


def backward(loss):
    loss.backward()
    return (loss.full_tensor() if hasattr(loss, "full_tensor") else loss).item()


def plain(x):
    return backward((model(x) - x[:, :2]).square().mean())


one_pass = plain
if way in ("tensor_sum", "tensor_mean"):
    from torch.distributed.tensor import DTensor, Partial
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = parallelize_module(model[0], mesh, ColwiseParallel(use_local_output=False))

    def one_pass(x):
        # On a mesh of one, torch would make the loss whole by itself.
        errors = (model(x).to_local() - 1).square()
        share, how = (errors.sum(), "sum") if way == "tensor_sum" else (errors.mean(), "avg")
        return backward(DTensor.from_local(share, mesh, [Partial(how)]))

elif way == "loss_parallel":
    from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

    model = parallelize_module(model[0], mesh, ColwiseParallel(use_local_output=False))

    def one_pass(x):
        with loss_parallel():
            return backward(nn.functional.cross_entropy(model(x), x.argmax(1)))

elif way == "pipeline":
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = model[:2] if rank == 0 else model[2:]
    stage = PipelineStage(model, rank, size, torch.device(device))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)

    def one_pass(x):
        losses = []
        schedule.step(x) if rank == 0 else schedule.step(target=x[:, :2], losses=losses)
        return torch.stack(losses).mean().item() if losses else None

elif way == "fully_shard":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=mesh)
    replicas = size
elif way == "first_fsdp":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, replicas = FullyShardedDataParallel(model, device_id=torch.device(device)), size
elif way == "by_hand":
    data, replicas = data + rank, size
elif way == "unknown":
    replicas = None

optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
for x in DataLoader(data, 16):
    optimizer.zero_grad()
    losses.append(one_pass(x.to(device)))
    optimizer.step()
with open(f"rank{rank}.json", "w") as file:
    json.dump({"losses": losses, "samples": replicas and 16 * replicas}, file)
dist.barrier()
dist.destroy_process_group()
