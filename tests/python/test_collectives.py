"""The collectives, the fused norm and MoE, against plain references."""

import importlib

import numpy
import pytest
import torch

import ccomm


def seeded(comm, rank, *shape, dtype=torch.float):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-4, 5, shape, generator=generator).to(comm.device, dtype)


def every_collective(comm, module_name, type_name):
    module = importlib.import_module(module_name)
    size, rank, root = comm.size, comm.rank, comm.size - 1
    inputs = numpy.stack([seeded(comm, r, 2 * size, 3).cpu().numpy() for r in range(size)])
    part = slice(2 * rank, 2 * rank + 2)

    def mine(values=inputs[rank], name=type_name):
        on_device = {"device": comm.device} if module is torch else {}
        return module.asarray(values.tolist(), dtype=getattr(module, name), **on_device)

    def same(found, expected):
        assert isinstance(found, type(mine())) and found.dtype == mine().dtype
        assert found.tolist() == expected.tolist()

    x = mine()
    assert comm.all_reduce(x) is x
    same(x, inputs.sum(0))
    x = mine()
    for op in ["prod", "min", "max"]:
        same(comm.all_reduce(x, op, out=mine()), getattr(inputs, op)(0))
    same(comm.reduce_scatter(x), inputs.sum(0)[part])
    same(comm.all_gather(x), inputs.reshape(-1, 3))
    same(comm.all_to_all(x), inputs[:, part].reshape(-1, 3))
    same(comm.broadcast(mine(), root), inputs[root])
    same(comm.scatter(x, root), inputs[root, part])
    same(comm.scatter(None if rank else x, 0, out=mine(inputs[0, :2])), inputs[0, part])
    gathered, reduced = comm.gather(x, root), comm.reduce(mine(), root, "max")
    if rank == root:
        same(gathered, inputs.reshape(-1, 3))
        same(reduced, inputs.max(0))
    else:
        assert gathered is None and reduced is None
    counts = mine(numpy.array([(rank + peer) % 3 for peer in range(size)]), "int32")
    rows, found = comm.all_to_all_v(x.reshape(size, 2, 3), counts)
    assert found.tolist() == counts.tolist()
    for peer, count in enumerate(counts.tolist()):
        same(rows[peer, :count], inputs[peer, part][:count])
    inbox = mine()
    comm.send_receive([(x, (rank + 1) % size)], [(inbox, (rank - 1) % size)])
    same(inbox, inputs[rank - 1])
    comm.stream_barrier()
    comm.all_reduce(x[:0])
    same(x, inputs[rank])
    whole = comm.empty((2 * size * size, 3), x.dtype)
    assert not whole.any()
    with comm.register(whole):
        same(comm.all_gather(x, out=whole), inputs.reshape(-1, 3))


@pytest.mark.parametrize(
    ("size", "module", "type_name"),
    [(1, "torch", "int64"), (3, "torch", "bfloat16"), (2, "arrays", "float64")],
)
def test_every_collective(ranks, device, size, module, type_name):
    arrays = "numpy" if device == "cpu" else "cupy"
    if module == "arrays":
        pytest.importorskip(arrays)
    ranks(size, every_collective, module.replace("arrays", arrays), type_name)


def move_other_types(comm):
    for dtype in [torch.bool, torch.int16, torch.complex64]:
        expected = torch.cat([seeded(comm, rank, 5, dtype=dtype) for rank in range(2)])
        assert torch.equal(comm.all_gather(seeded(comm, comm.rank, 5, dtype=dtype)), expected)
    x = torch.tensor(float(comm.rank), device=comm.device)
    assert comm.all_gather(x).tolist() == [0, 1]
    assert comm.all_reduce(x, "avg").item() == 0.5
    if comm.rank:
        comm.send(x + 1, 0)
    else:
        assert comm.receive(x, 1).item() == 1.5


def test_scalars_and_types_that_only_move(ranks):
    ranks(2, move_other_types)


def refuse(comm):
    x = seeded(comm, comm.rank, 4, 2)
    frozen = numpy.zeros(4)
    frozen.flags.writeable = False
    on_cpu = comm.device == "cpu"
    for error, message, call in [
        (TypeError, "x is a list", lambda: comm.all_reduce([1.0])),
        (TypeError, "type bool", lambda: comm.all_reduce(x.bool())),
        (TypeError, "no dense memory", lambda: comm.all_reduce(x.to_sparse())),
        (TypeError, "type of x, float32, not int32", lambda: comm.all_reduce(x, out=x.int())),
        (ValueError, "is on meta", lambda: comm.all_reduce(x.to("meta"))),
        (ValueError, "not contiguous", lambda: comm.all_reduce(x.T)),
        (ValueError, "requires a gradient", lambda: comm.all_reduce(x.clone().requires_grad_())),
        (ValueError, "conjugate", lambda: comm.all_gather(x.cfloat().conj())),
        (ValueError, "negated", lambda: comm.all_gather(x[0, :1].cfloat().conj().imag)),
        (ValueError, "one of 'sum'", lambda: comm.all_reduce(x, "mean")),
        (ValueError, "must have 16 elements", lambda: comm.all_gather(x, out=x)),
        (ValueError, "divide among 2 ranks", lambda: comm.reduce_scatter(x[:3])),
        (ValueError, "root must be from 0 to 1", lambda: comm.broadcast(x, 2)),
        (ValueError, "overlap", lambda: comm.all_reduce(x[:3], out=x[1:])),
        (ValueError, "read-only" if on_cpu else "is on cpu", lambda: comm.all_reduce(frozen)),
        ((TypeError, ValueError), ">f4|on cpu", lambda: comm.all_reduce(numpy.zeros(1, ">f4"))),
        ((TypeError, ValueError), "objects|on cpu", lambda: comm.all_gather(numpy.array([{}]))),
        ((TypeError, ValueError), "stream", lambda: comm.all_reduce(x, stream="mine")),
        (ValueError, r"weight must have the shape \(2,\)", lambda: comm.all_reduce_rms_norm(x, x)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(comm.all_reduce(x), seeded(comm, 0, 4, 2) + seeded(comm, 1, 4, 2))


def test_bad_arguments_are_named_and_leave_the_ranks_in_step(ranks):
    ranks(2, refuse)


def refuse_on_one_rank(comm, is_transfer, has_bad_peer):
    x = seeded(comm, 0, 4, 4)
    call = [comm.all_reduce, lambda x: (comm.send, comm.receive)[comm.rank](x, 1 - comm.rank)]
    if comm.rank == 0 and has_bad_peer:
        with pytest.raises(ValueError, match="peer must be from 0 to 1"):
            comm.send_receive([(x, 1), (x, 2)])
    elif comm.rank == 0:
        with pytest.raises(ValueError, match="not contiguous"):
            call[is_transfer](x.T)
    try:
        call[is_transfer](x)
        comm.synchronize()
    except ccomm.Error as error:
        comm.barrier()
        return type(error)
    comm.barrier()


@pytest.mark.parametrize("how", [(False, False), (True, False), (True, True)])
def test_a_refused_call_is_not_paired_with_the_next(ranks, how):
    assert ranks(2, refuse_on_one_rank, *how)[1] is ccomm.Mismatch


def gather_other_types(comm):
    with pytest.raises(ccomm.Mismatch, match="bf16"):
        comm.all_gather(seeded(comm, 0, 4, dtype=[torch.half, torch.bfloat16][comm.rank]))
        comm.synchronize()
    comm.barrier()


def test_types_of_one_width_are_told_apart(ranks):
    ranks(2, gather_other_types)


def overwrite_a_saved_tensor(comm):
    x, weight = seeded(comm, 0, 4), seeded(comm, 1, 4).requires_grad_()
    loss = (x * weight).sum()
    comm.all_reduce(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_notices_a_call_in_place(ranks):
    ranks(1, overwrite_a_saved_tensor)


def normalise(comm):
    def inputs():
        return [seeded(comm, seed, 3, 5, 64, dtype=torch.bfloat16) for seed in (comm.rank, 7)]

    weight = seeded(comm, 8, 64, dtype=torch.bfloat16)
    total = sum(seeded(comm, seed, 3, 5, 64) for seed in (0, 1, 7))
    expected = torch.nn.functional.rms_norm(total, [64], weight.float() + 1, 0.5)
    x, residual = inputs()
    out, summed = comm.all_reduce_rms_norm(x, weight, residual, eps=0.5, weight_offset=1)
    assert out is x and summed is residual and torch.equal(summed.float(), total)
    torch.testing.assert_close(out, expected.bfloat16())

    x, residual = inputs()
    codes, scale = x.to(torch.float8_e4m3fn), torch.tensor(0.25, device=comm.device)
    out, _ = comm.all_reduce_rms_norm(
        x, weight, residual, eps=0.5, weight_offset=1, fp8_out=codes, fp8_scale=scale
    )
    torch.testing.assert_close(out.float() / 4, expected, rtol=1 / 16, atol=0.01)


def test_the_fused_norm(ranks):
    ranks(2, normalise)


def route(comm, fp8, in_halves):
    moe = comm.moe(experts=4, top_k=2, hidden=128, max_tokens=6, dtype=torch.bfloat16, fp8=fp8)
    tokens = 5 - 2 * comm.rank
    x = seeded(comm, comm.rank, tokens, 128, dtype=torch.bfloat16)
    indices = torch.tensor([[0, 3], [2, -1], [1, 0], [-1, -1], [3, 2]], device=comm.device)[:tokens]
    weights = seeded(comm, 9, tokens, 2)
    if in_halves:
        moe.send_dispatch(x, indices.int())
        got = moe.receive_dispatch()
    else:
        got = moe.dispatch(x, indices)
    assert got.counts.tolist() == [[4, 2], [3, 3]][comm.rank]
    assert got.origins[0, :3].tolist() == [[0, 2, 6], [1, 4, 7]][comm.rank]
    rows = got.tokens.float() * (got.scales if fp8 else 1)
    factors = torch.arange(2, device=comm.device) + 2 * comm.rank + 1
    answers = (rows.round() * factors[:, None, None]).bfloat16()
    if in_halves:
        moe.send_combine(answers)
        out = moe.receive_combine(weights)
    else:
        out = moe.combine(answers, weights)
    assert torch.equal(out, (x * (weights * (indices + 1)).sum(1, keepdim=True)).bfloat16())

    with pytest.raises(ValueError, match=r"indices must have the shape \(\d, 2\)"):
        moe.dispatch(x, indices[:2])
    indices[0, 0] = 4 if comm.rank == 0 else 0
    moe.dispatch(x, indices, out=got)
    if comm.rank == 0:
        with pytest.raises(ccomm.InvalidArgument, match="expert"):
            moe.combine(answers, weights)
            comm.synchronize()
    else:
        moe.combine(answers, weights)
    comm.synchronize()
    assert moe.missing() == []
    comm.barrier()


@pytest.mark.parametrize(("fp8", "in_halves"), [(False, False), (True, True)])
def test_moe(ranks, fp8, in_halves):
    ranks(2, route, fp8, in_halves)


def test_closing_a_moe_raises_what_nobody_has_seen(device):
    with ccomm.Comm(device=device, collectives=False) as comm:
        moe = comm.moe(experts=1, top_k=1, hidden=8, max_tokens=1, dtype=torch.half)
        moe.dispatch(seeded(comm, 0, 1, 8).half(), torch.tensor([[5]], device=device))
        with pytest.raises(ccomm.InvalidArgument, match="expert"):
            moe.close()


def use_streams(comm):
    x, side, graph = seeded(comm, 0, 1024), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    mesh = comm.mesh(pair=comm.empty((2, 1024), torch.float))
    other = 1 - comm.rank
    with torch.cuda.graph(graph, stream=side):
        comm.all_reduce(x, out=mesh.pair[0])
        mesh.put(mesh.pair[1], mesh.pair[0], other, signal=True)
        with torch.cuda.stream(torch.cuda.default_stream()):
            mesh.wait(other, stream=side)
    comm.synchronize()
    assert not mesh.pair.any()
    comm.barrier()
    graph.replay()
    comm.synchronize()
    assert torch.equal(mesh.pair[1], 2 * x)
    with pytest.raises(ccomm.InvalidArgument, match="another stream"):
        comm.all_gather(x, stream=side)


def test_calls_follow_the_current_stream_into_a_graph(ranks, device):
    if device == "cpu":
        pytest.skip("CPU ranks have no streams: give --device cuda")
    ranks(2, use_streams)
