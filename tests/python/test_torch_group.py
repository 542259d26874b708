"""init_process_group("ccomm"), through the calls that programs make."""

import contextlib
import copy
import datetime
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import ccomm
import ccomm.torch

# More than any buffer between two ranks holds, so that a send cannot end before its receive starts.
LONG = (5 << 20) // 4


def in_group(comm, path, body, *args):
    if comm.device != "cpu":
        torch.cuda.set_device(comm.device)
    dist.init_process_group(
        "ccomm",
        store=dist.FileStore(path),
        rank=comm.rank,
        world_size=comm.size,
        timeout=datetime.timedelta(seconds=120),
    )
    try:
        body(comm.rank, comm.size, torch.device(comm.device), *args)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def group(ranks, tmp_path):
    return lambda size, body, *args: ranks(size, in_group, str(tmp_path / "store"), body, *args)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def numbers(rank, shape, dtype=torch.float32, device="cpu"):
    """Small integers, whose sums and products are exact in every type."""
    values = torch.randint(-3, 4, (*shape, 2), generator=torch.Generator().manual_seed(rank))
    if dtype.is_complex:
        return torch.view_as_complex(values.float()).to(device, dtype)
    return values[..., 0].contiguous().to(device, dtype)


def strided(tensor):
    """The same values, with gaps between them."""
    return torch.stack([tensor, tensor], -1)[..., 0]


FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def reductions(rank, size, device):
    integers = (torch.bool, torch.uint8, torch.int16, torch.int64)
    cases = [(dtype, op) for dtype in integers for op in FOLDS]
    cases += [(dtype, op) for dtype in (torch.bfloat16, torch.float64) for op in list(FOLDS)[:4]]
    for dtype, op in [*cases, (torch.complex64, ReduceOp.SUM)]:
        terms = [numbers(peer, (size, 9), dtype) for peer in range(size)]
        expected = functools.reduce(FOLDS[op], terms)
        for lay_out in (torch.clone, strided):
            mine = terms[rank].to(device)
            total, rooted, part = lay_out(mine), lay_out(mine), lay_out(mine[:1])
            dist.all_reduce(total, op)
            dist.reduce(rooted, 1, op)
            dist.reduce_scatter_tensor(part, lay_out(mine), op)
            same(total, expected)
            same(rooted, expected if rank == 1 else mine)
            same(part[0], expected[rank])

    x = torch.full((), rank * 2.0, device=device)
    dist.all_reduce(x, ReduceOp.AVG)
    assert x.item() == size - 1
    dist.all_reduce(x, dist._make_nccl_premul_sum(rank + 1.0))
    assert x.item() == (size - 1) * sum(range(size + 1))


def test_every_type_and_operator_reduces_as_torch_does(group):
    group(3, reductions)


def lists_and_splits(rank, size, device):
    for dtype in (torch.int16, torch.complex64):
        for lengths in ([4] * size, range(size)):
            parts = [numbers(peer, (n, 2), dtype, device) for peer, n in enumerate(lengths)]
            outputs = [strided(torch.zeros_like(part)) for part in parts]
            dist.all_gather(outputs, strided(parts[rank]))
            same(outputs, parts)
            dist.reduce_scatter(outputs[rank], [part * (rank + 1) for part in parts])
            same(outputs[rank], parts[rank] * sum(range(size + 1)))

        parts = [numbers(peer, (2, 3), dtype, device) for peer in range(size)]
        whole = strided(torch.zeros(size * 2, 3, dtype=dtype, device=device))
        dist.all_gather_into_tensor(whole, parts[rank])
        same(whole, torch.cat(parts))
        x = parts[rank].t().clone()
        dist.broadcast(x, 2)
        same(x, parts[2].t())
        outputs = [torch.zeros_like(part) for part in parts] if rank == 1 else None
        dist.gather(parts[rank], outputs, 1)
        x = strided(torch.zeros_like(parts[0]))
        dist.scatter(x, outputs and outputs[::-1], 1)
        same(x, parts[size - 1 - rank])

    # Rank 0's parts are even, so it gives no sizes, while the others must.
    def sent(source, target):
        return torch.full((1 + source * target, 2), 10.0 * source + target, device=device)

    inputs = [sent(rank, peer) for peer in range(size)]
    expected = [sent(peer, rank) for peer in range(size)]
    rows = [len(part) for part in inputs] if rank else None
    x = torch.cat(inputs)
    dist.all_to_all_single(x, x, rows, rows)
    same(x, torch.cat(expected))
    outputs = [strided(torch.zeros_like(part)) for part in expected]
    dist.all_to_all(outputs, inputs)
    same(outputs, expected)


def test_lists_uneven_parts_and_strides(group):
    group(3, lists_and_splits)


def objects_and_subgroups(rank, size, device):
    everyone = [None] * size
    dist.all_gather_object(everyone, {"rank": "é" * rank})
    assert everyone == [{"rank": "é" * peer} for peer in range(size)]
    mine = [None]
    dist.scatter_object_list(mine, everyone, src=1)
    assert mine == [everyone[rank]]
    dist.broadcast_object_list(mine, src=2)
    assert mine == [everyone[2]]
    if rank == 0:
        dist.send_object_list(["text"], 1)
    if rank == 1:
        dist.recv_object_list(mine, 0)
        assert mine == ["text"]

    outer, gloo = dist.new_group([0, 2]), dist.new_group(backend="gloo")
    if rank != 1:
        x = torch.tensor([rank + 1], device=device)
        dist.broadcast(x, 2, group=outer)
        assert (x.item(), dist.get_backend(outer)) == (3, "ccomm")
        dist.destroy_process_group(outer)
        with pytest.raises(ccomm.Aborted, match="destroyed"):
            outer.allreduce([x])
    x = torch.ones(1)
    dist.all_reduce(x, group=gloo)
    dist.all_reduce(x)
    assert x.item() == size * size
    dist.group.WORLD.broadcast(x.fill_(rank), 1).wait()
    dist.group.WORLD.allreduce(x).wait()
    assert x.item() == size
    dist.barrier()


def test_objects_and_subgroups_beside_gloo(group):
    group(3, objects_and_subgroups)


def asynchronous_calls(rank, size, device):
    xs = [torch.full((3,), float(i), device=device) for i in range(20)]
    works = [dist.all_reduce(x, async_op=True) for x in xs]
    dist.all_reduce(xs[-1])
    assert all(work.wait() for work in works)
    assert [x[0].item() for x in xs] == [i * size for i in range(19)] + [19 * size * size]

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0] + 1

    x = torch.ones(2, device=device)
    result = dist.all_reduce(x, async_op=True).get_future().then(again).wait()
    same(result, torch.full((2,), size * size + 1.0))

    with dist._coalescing_manager(device=device, async_ops=True) as batch:
        dist.all_reduce(xs[1])
        dist.all_reduce(xs[2])
    batch.wait()
    assert [xs[1][0].item(), xs[2][0].item()] == [size * size, 2 * size * size]

    # Rank 1 makes its call only after rank 0 has seen its own pending.
    x, go = torch.ones(1), torch.zeros(1)
    if rank == 1:
        dist.recv(go, 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(ccomm.Timeout, match="wait again"):
            work.wait(datetime.timedelta(milliseconds=1))
        dist.send(go, 1)
    assert work.wait() and work.is_completed() and x.item() == size


def test_asynchronous_calls_keep_their_order_and_give_futures(group):
    group(2, asynchronous_calls)


def transfers(rank, size, device):
    left, right = (rank - 1) % size, (rank + 1) % size
    mine = torch.arange(LONG, device=device, dtype=torch.int32) + rank
    inboxes = [strided(torch.zeros_like(mine)) for _ in range(2)]
    send = dist.P2POp(dist.isend, mine, right)
    receives = [dist.P2POp(dist.irecv, inbox, left) for inbox in inboxes]
    for work in dist.batch_isend_irecv([send, send, *receives]):
        work.wait()
    same(inboxes, [mine - rank + left] * 2)

    x = torch.tensor([rank], device=device)
    if rank == 2:
        dist.send(x, 0)
    if rank == 0:
        assert dist.recv(x, 2) == 2 and x.item() == 2

    # On the CPU any order works, and tags choose the message.
    mine, inboxes = mine.cpu(), [torch.zeros(n, dtype=torch.int32) for n in (LONG, 1, 0)]
    works = [dist.isend(mine[: len(inbox)], right, tag=tag) for tag, inbox in enumerate(inboxes)]
    dist.barrier()
    for tag in (2, 1, 0):
        dist.recv(inboxes[tag], left, tag=tag)
        same(inboxes[tag], mine[: len(inboxes[tag])] - rank + left)
    assert all(work.wait() for work in works)


def test_sends_and_receives_do_not_wait_for_each_other(group):
    group(3, transfers)


def refusals(rank, size, device):
    x, transfer = torch.ones(size + 1, device=device), dist.recv if rank else dist.send
    for error, text, call in [
        (ccomm.Unsupported, "BAND is not defined", lambda: dist.all_reduce(x, ReduceOp.BAND)),
        (ccomm.Unsupported, "AVG", lambda: dist.all_reduce(x.bool(), ReduceOp.AVG)),
        (ccomm.Unsupported, "dense", lambda: dist.all_reduce(x.to_sparse())),
        (ccomm.Unsupported, "any source", lambda: dist.recv(x)),
        (ccomm.InvalidArgument, "tag", lambda: dist.send(x, 1 - rank, tag=-1)),
        (ccomm.InvalidArgument, "one for each rank", lambda: dist.all_gather([x], x)),
        (ccomm.InvalidArgument, "give it 6", lambda: dist.all_gather_into_tensor(x, x)),
        (ccomm.InvalidArgument, "split sizes", lambda: dist.all_to_all_single(x, x)),
        (ccomm.Mismatch, "same size", lambda: transfer(x.cpu()[rank:], 1 - rank)),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.all_reduce(x)
    same(x, torch.full((size + 1,), float(size)))

    future = dist.all_reduce(torch.ones(rank + 1), async_op=True).get_future()
    with pytest.raises(RuntimeError, match="same calls"):
        future.wait()


def test_refused_calls_say_why_and_leave_the_group_usable(group):
    group(2, refusals)


def lonely_calls(rank, size, device):
    for call in (dist.all_reduce, functools.partial(dist.recv, src=1)):
        hasty = dist.new_group()
        dist.barrier()
        if rank == 0:
            hasty._get_backend(torch.device("cpu")).set_timeout(datetime.timedelta(seconds=0.05))
            with pytest.raises(ccomm.Timeout) as caught:
                call(torch.ones(1), group=hasty)
            assert caught.value.peer == 1
        dist.barrier()


def test_a_call_that_no_peer_makes_times_out(group):
    group(2, lonely_calls)


def pending_calls(rank, size, device):
    x, y = torch.full((LONG,), float(rank)), torch.zeros(1)
    doomed = dist.new_group()
    unmatched = dist.irecv(y, 1 - rank, doomed, tag=7)
    if rank == 0:
        dist.isend(x + 5, 1, doomed)
    dist.barrier()
    if rank == 1:
        dist.recv(x, 0, doomed)
        same(x, torch.full((LONG,), 5.0))
    dist.destroy_process_group(doomed)
    with pytest.raises((ccomm.Aborted, ccomm.PeerLost, ccomm.InvalidArgument)):
        unmatched.wait()


def test_destroying_a_group_finishes_sends_and_ends_receives(group):
    group(2, pending_calls)


UNFINISHED = """
import torch, torch.distributed as dist, ccomm.torch
dist.init_process_group("ccomm")
x = torch.ones(1)
dist.all_reduce(x)
print("sum", x.item())
dist.irecv(x, dist.get_rank()).get_future().then(lambda future: print("ended"))
"""


def test_a_program_exits_cleanly_with_work_pending(launch):
    assert launch(1, "-c", UNFINISHED)[0].splitlines()[-2:] == ["sum 1.0", "ended"]


def training(rank, size, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    model = torch.nn.Sequential(*layers).to(device)
    batches = torch.randn(3, size, 4, 5).to(device)

    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]

    expected = train(copy.deepcopy(model), batches)
    mesh = init_device_mesh(device.type, (size,))
    for options in ({}, {"find_unused_parameters": True}):
        ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options)
        assert_close(train(ddp, batches[:, rank]), expected)
    assert_close(train(fully_shard(copy.deepcopy(model), mesh=mesh), batches[:, rank]), expected)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    assert_close(train(parallelize_module(copy.deepcopy(model), mesh, plan), batches), expected)


def test_ddp_fsdp_and_dtensor_train_as_one_process_does(group):
    group(2, training)


def functional_collectives(rank, size, device):
    import torch.distributed._functional_collectives as functional

    def step(x):
        world = dist.group.WORLD
        x = functional.all_gather_tensor(x, 0, world)
        x = functional.all_to_all_single(x * (rank + 1), None, None, world)
        x = functional.reduce_scatter_tensor(x, "sum", 0, world) + 0
        dist.all_reduce(x)
        return x

    x = torch.full((2,), rank + 1.0, device=device)
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        same(function(x), torch.full((2,), 9.0))


def test_functional_collectives_run_eagerly_and_compiled(group):
    group(2, functional_collectives)


def captured(rank, size, device):
    x = torch.ones(4, device=device)
    dist.all_reduce(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    for value in (1.0, 2.0):
        x.fill_(value)
        graph.replay()
        same(x, torch.full((4,), value * size * size))

    # NCCL refuses ranks that share a GPU, so each rank has a group of its own.
    alone = [dist.new_group([peer], backend="nccl") for peer in range(size)][rank]
    y = torch.zeros_like(x)
    dist.all_gather_into_tensor(y, x, group=alone)
    dist.all_reduce(y)
    same(y, x * size)


def test_calls_can_be_captured_and_run_beside_nccl(group, device):
    if device == "cpu":
        pytest.skip("CUDA graphs and NCCL need a GPU")
    group(2, captured)


def refuse_on_rank_0(rank, size, device):
    x = torch.ones(2, device=device)
    whole = x.new_zeros(4)
    for refused, good in [
        (lambda group: dist.all_gather_into_tensor(whole[:3], x, group), dist.all_reduce),
        (lambda group: dist.all_reduce(x, ReduceOp.BAND, group), dist.all_reduce),
        (lambda group: dist.all_reduce(x.to_sparse(), group=group), dist.all_reduce),
        (
            lambda group: dist.all_to_all_single(whole[:3], x, group=group),
            lambda x, group: dist.all_to_all_single(whole[:2], x, group=group),
        ),
    ]:
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(ccomm.Error):
                refused(group)
            # Whether this fails too depends on whether it needs data from the peer.
            with contextlib.suppress(ccomm.Error):
                good(x, group=group)
        else:
            with pytest.raises(ccomm.Mismatch):
                good(x, group=group)
                dist.barrier(group)
        dist.barrier()
        dist.destroy_process_group(group)


def test_a_refused_call_is_not_paired_with_the_next(group):
    group(2, refuse_on_rank_0)
