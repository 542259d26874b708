"""DDP and both kinds of FSDP reach the losses of a single process."""

import torch.distributed as dist
import workload
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

STEPS = 10


def with_ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)


def with_fsdp1(model, device):
    policy = ModuleWrapPolicy([nn.TransformerEncoderLayer])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)


def with_fsdp2(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model:
        if isinstance(layer, nn.TransformerEncoderLayer):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    optimizer = workload.new_optimizer(model)
    for step in range(STEPS):
        loss = workload.backward(model, step, device, rank, size)
        optimizer.step()
        dist.all_reduce(loss)
        yield loss.item() / size


def main():
    device = workload.launched_device()
    dist.init_process_group(workload.BACKEND)
    wanted = workload.single_process_losses(STEPS, device)
    for wrap in (with_ddp, with_fsdp1, with_fsdp2):
        losses = list(train(wrap(workload.new_model(device), device), device))
        workload.check_losses(wrap.__name__, losses, wanted)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
