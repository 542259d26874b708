"""Two of four ranks are killed in mid-training, and the rest reach a single process's losses.

After the first, the survivors abort and form a new group. After the second, they shrink it.
"""

import multiprocessing
import os
import signal
import tempfile
import time

# Otherwise PyTorch's watchdog pauses a minute for a dump, and ends the process.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "1"

import torch
import torch.distributed as dist
import workload

RANKS, STEPS = 4, 10
VICTIMS = {3: 0, 7: 2}  # By step, in the ranks' first numbers.


def join(folder, members, me, device):
    store = dist.FileStore(f"{folder}/store-{len(members)}", len(members))
    dist.init_process_group(
        workload.BACKEND,
        store=store,
        rank=members.index(me),
        world_size=len(members),
        device_id=device if workload.ON_GPU else None,
    )


def regroup(folder, members, victim, me, device):
    survivors = [member for member in members if member != victim]
    if workload.ON_GPU and len(members) < RANKS:
        flags = dist.distributed_c10d.SHRINK_ABORT
        dist.shrink_group([members.index(victim)], shrink_flags=flags)
    else:
        dist.distributed_c10d._abort_process_group()
        join(folder, survivors, me, device)
    return survivors


def checked_step(ddp, step, device):
    """A failed kernel leaves garbage, which only the next call reveals."""
    size = dist.get_world_size()
    loss = workload.backward(ddp, step, device, dist.get_rank(), size)
    dist.all_reduce(loss)
    mean = loss.item() / size
    dist.barrier()
    return mean


def die():
    time.sleep(0.5)  # The others' kernels are then waiting for this rank.
    os.kill(os.getpid(), signal.SIGKILL)


def train(folder, me):
    device = workload.choose_device(me)
    wanted = workload.single_process_losses(STEPS, device)
    members = list(range(RANKS))
    join(folder, members, me, device)
    model = workload.new_model(device)
    optimizer = workload.new_optimizer(model)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    losses = []
    while (step := len(losses)) < STEPS:
        victim = VICTIMS.get(step)
        if victim == me:
            die()
        try:
            losses.append(checked_step(ddp, step, device))
        except RuntimeError as error:
            if victim not in members:
                raise
            print(f"rank {me} in step {step}: {str(error).splitlines()[-1]}")
        else:
            assert victim not in members, "the loss of a rank went unnoticed"
            optimizer.step()
            continue
        del ddp
        members = regroup(folder, members, victim, me, device)
        ddp = torch.nn.parallel.DistributedDataParallel(model)
    assert dist.get_world_size() == RANKS - len(VICTIMS)
    workload.check_losses(f"rank {me}", losses, wanted)
    dist.destroy_process_group()


def main():
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [spawn.Process(target=train, args=(folder, r)) for r in range(RANKS)]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + 240
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
        endings = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
    wanted = [-signal.SIGKILL if r in VICTIMS.values() else 0 for r in range(RANKS)]
    assert endings == wanted, f"the ranks ended with {endings}"


if __name__ == "__main__":
    main()
