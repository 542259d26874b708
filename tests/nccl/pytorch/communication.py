"""The calls of torch.distributed that training does not reach, on expandable segments."""

import os

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"

import torch
import torch.distributed as dist
import workload


def expect(tensor, wanted):
    wanted = torch.as_tensor(wanted, dtype=tensor.dtype, device=tensor.device)
    assert torch.equal(tensor, wanted.expand_as(tensor)), f"{tensor} is not {wanted}"


def uneven_all_to_all(rank, size):
    def message(source, target):
        length = (2 * source + target) % 4 * 70001
        return torch.arange(length) * 100 + source * 10 + target

    sent = [message(rank, peer) for peer in range(size)]
    wanted = [message(peer, rank) for peer in range(size)]
    output = torch.zeros_like(torch.cat(wanted))
    dist.all_to_all_single(
        output, torch.cat(sent), [len(m) for m in wanted], [len(m) for m in sent]
    )
    expect(output, torch.cat(wanted))

    output = torch.zeros(size)
    dist.all_to_all_single(output, torch.arange(size) + 10.0 * rank)
    expect(output, torch.arange(size) * 10 + rank)


def batched_and_single_transfers(rank, size):
    following, previous = (rank + 1) % size, (rank - 1) % size
    received = [torch.zeros(3_000_001), torch.zeros(5)]
    operations = [
        dist.P2POp(dist.isend, torch.full_like(received[0], rank), following),
        dist.P2POp(dist.isend, torch.full_like(received[1], rank), previous),
        dist.P2POp(dist.irecv, received[0], previous),
        dist.P2POp(dist.irecv, received[1], following),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    expect(received[0], previous)
    expect(received[1], following)

    if rank == 0:
        dist.send(torch.full((5,), 7.0), 1)
    if rank == 1:
        dist.recv(received[1], 0)
        expect(received[1], 7)


def rooted_and_object_collectives(rank, size):
    mine = torch.full((9,), rank + 1.0)
    parts = [torch.zeros(9) for _ in range(size)] if rank == 1 else None
    dist.gather(mine, parts, dst=1)
    dist.scatter(mine, parts[::-1] if parts else None, src=1)
    expect(mine, size - rank)
    dist.reduce(mine, 0, dist.ReduceOp.MAX)
    dist.broadcast(mine, 0)
    expect(mine, size)
    names = [None] * size
    dist.all_gather_object(names, "x" * rank)
    assert names == ["x" * peer for peer in range(size)]


def subgroups(rank, size):
    """With a bound device these are splits, in which the other ranks have no colour."""
    for members in ([0, size - 1], [1]):
        group = dist.new_group(members)
        if rank in members:
            value = torch.full((1000,), rank + 1.0)
            dist.all_reduce(value, group=group)
            expect(value, sum(members) + len(members))


def non_blocking_group(rank, size):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    group = dist.new_group(pg_options=options)
    value = torch.ones(3)
    dist.all_reduce(value, group=group)
    expect(value, size)
    dist.destroy_process_group(group)


def premultiplied_sum(rank, size):
    for factor in (rank + 1.0, torch.tensor([rank + 1.0])):
        value = torch.full((100,), 2.0)
        dist.all_reduce(value, dist._make_nccl_premul_sum(factor))
        expect(value, size * (size + 1))


def captured_graph(rank, size):
    value, gathered, received = (torch.zeros(n * 5000) for n in (1, size, 1))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        dist.all_gather_into_tensor(gathered, value)
        operations = [
            dist.P2POp(dist.isend, value, (rank + 1) % size),
            dist.P2POp(dist.irecv, received, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        total = value * 2
        dist.all_reduce(total)
    for replay in range(5):
        value.fill_(rank + replay)
        graph.replay()
        expect(gathered, torch.arange(size).repeat_interleave(5000) + replay)
        expect(received, (rank - 1) % size + replay)
        dist.all_reduce(total)
        expect(total, size * size * (size - 1 + 2 * replay))


def tensor_across_expandable_chunks(rank, size):
    value = torch.arange(12_000_000, dtype=torch.int32) + rank
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    dist.all_reduce(value)
    expect(value, torch.arange(12_000_000) * size + size * (size - 1) // 2)


def symmetric_memory_pool(rank, size):
    """Its segments become windows, into which peers write the results."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        value = torch.full((4 << 20,), rank + 1.0)
    backend.register_mem_pool(pool, symm=True)
    dist.all_reduce(value)
    expect(value, size * (size + 1) // 2)
    backend.deregister_mem_pool(pool)


def main():
    device = workload.launched_device()
    torch.set_default_device(device)
    bound = device if workload.ON_GPU else None
    dist.init_process_group(workload.BACKEND, device_id=bound)
    checks = [
        uneven_all_to_all,
        batched_and_single_transfers,
        rooted_and_object_collectives,
        subgroups,
    ]
    if workload.ON_GPU:
        checks += [
            non_blocking_group,
            premultiplied_sum,
            captured_graph,
            tensor_across_expandable_chunks,
            symmetric_memory_pool,
        ]
    for check in checks:
        check(dist.get_rank(), dist.get_world_size())
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{check.__name__}: passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
