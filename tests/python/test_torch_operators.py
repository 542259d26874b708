"""ccomm's calls under torch.compile, autograd and CUDA graphs."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import ccomm
import ccomm.torch as ct


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def numbers(comm, *shape, rank=None, dtype=torch.float32):
    generator = torch.Generator().manual_seed(comm.rank if rank is None else rank)
    return torch.randn(shape, generator=generator).to(comm.device, dtype)


def assert_same_as_eager(function, *inputs, **options):
    """The results must agree, and so must what is left in the inputs."""
    outcomes = []
    for run in (function, compiled(function, **options)):
        copies = [x.clone() for x in inputs]
        outcomes.append((run(*copies), copies))
    assert_close(*outcomes, rtol=0, atol=0)


def collectives(comm):
    other = 1 - comm.rank

    def step(x, y, z, rows, counts):
        results = [comm.all_reduce(x, "max"), comm.all_reduce(x + 1, out=y).clone()]
        results += [comm.reduce(y, 1, "avg"), comm.broadcast(z, 1).clone()]
        results += [comm.reduce_scatter(y), comm.all_gather(y), comm.all_to_all(y)]
        results += [comm.gather(y, 0), comm.scatter(y, 1)]
        results += [comm.scatter(y if comm.rank else None, 1, out=torch.empty_like(y[:2]))]
        results += comm.all_to_all_v(rows * 2, counts, out=rows)
        comm.stream_barrier()
        comm.send_receive([(y[0], other)], [(z[0], other)])
        if comm.rank:
            comm.send(y[1], 0)
        else:
            comm.receive(z[1], 1)
        return results

    counts = torch.tensor([1, 2], dtype=torch.int32, device=comm.device)
    assert_same_as_eager(step, *numbers(comm, 3, 4, 3), numbers(comm, 2, 3, 2), counts)


def test_compiled_collectives_do_what_eager_ones_do(ranks):
    ranks(2, collectives)


def norm_and_moe(comm):
    moe = comm.moe(experts=4, top_k=2, hidden=128, max_tokens=3, dtype=torch.bfloat16, fp8=True)

    def experts(got):
        used = torch.arange(moe.capacity, device=comm.device) < got.counts[:, None]
        return torch.where(used[..., None], got.tokens.float() * got.scales, 0).bfloat16()

    def layer(x, residual, weight, indices, weights):
        fp8 = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        comm.all_reduce_rms_norm(x.clone(), weight, fp8_out=fp8, fp8_scale=weights[0, 0])
        comm.all_reduce_rms_norm(x, weight, residual, eps=0.5, weight_offset=1.0)
        whole = moe.combine(experts(moe.dispatch(x, indices)), weights)
        moe.send_dispatch(whole, indices, layer=1)
        moe.send_combine(experts(moe.receive_dispatch()))
        return fp8.float(), whole, moe.receive_combine(weights)

    x = numbers(comm, 7, 128, dtype=torch.bfloat16)
    indices = torch.tensor([[0, 3], [2, -1], [1, comm.rank * 2]], device=comm.device)
    assert_same_as_eager(layer, x[:3], x[3:6], x[6], indices, numbers(comm, 3, 2))


def test_the_fused_norm_and_moe_compile(ranks):
    ranks(2, norm_and_moe)


def moe_keeps_its_codes(comm):
    moe = comm.moe(experts=2, top_k=1, hidden=128, max_tokens=1, dtype=torch.bfloat16, fp8=True)
    x, weights = numbers(comm, 1, 128, dtype=torch.bfloat16), numbers(comm, 1, 1)
    indices = torch.tensor([[0]], device=comm.device)
    earlier = None
    for _ in range(2):
        codes = weakref.ref(moe.dispatch(x, indices).tokens)
        assert codes() is not None
        assert earlier is None or earlier() is None
        earlier = codes
        moe.combine(x.new_zeros(moe.local_experts, moe.capacity, 128), weights)


def test_answers_cannot_be_allocated_where_the_latest_fp8_tokens_lie(ranks):
    ranks(2, moe_keeps_its_codes)


def ordered(comm):
    """Rank 0 runs the function as it is written, so a call that rank 1 loses or moves fails."""
    other = 1 - comm.rank
    slots = comm.empty((2, 4), torch.float32)
    mesh = comm.mesh(slots=slots)
    outbox, inbox = ct.Buffer(slots[0]), ct.Buffer(slots[1])

    def step(x):
        ct.all_reduce(comm, x[:1])
        late, early = ct.all_reduce(comm, x[:2]), ct.all_reduce(comm, x[:3])
        twice = ct.all_gather(comm, x), ct.all_gather(comm, x)
        before = inbox.read()
        outbox.write(x)
        ct.signal(mesh, other)
        ct.wait(mesh, other)
        ct.put(mesh, inbox, outbox, other, signal=True)
        ct.wait(mesh, other)
        return early, late, *twice, before, inbox.read()

    run = step
    if comm.rank:
        # The graph needs no kernel of inductor's, and probing for vector units takes seconds.
        run = compiled(step, "inductor", options={"cpp.vec_isa_ok": False})
    previous = torch.zeros(4, device=comm.device)
    for scale in (1, 2, 3):
        parts = [numbers(comm, 4, rank=rank) * scale for rank in range(2)]
        total, whole = sum(parts), torch.cat(parts)
        expected = total[:3], total[:2], whole, whole, previous, parts[other]
        assert_close(run(parts[comm.rank]), expected)
        previous = parts[other]


def test_inductor_drops_merges_and_moves_no_call(ranks):
    ranks(2, ordered, timeout=200)


def gets_and_values(comm):
    other = 1 - comm.rank
    words = comm.empty((3, 1), torch.int64)
    mesh = comm.mesh(words=words)
    mine, fetched, flag = map(ct.Buffer, words)

    def step(x):
        mine.write(x + ct.all_reduce(comm, torch.tensor([comm.rank], device=x.device)))
        ct.put_value(mesh, flag, 7 + comm.rank, other)
        ct.signal(mesh, other)
        ct.wait(mesh, other)
        ct.get(mesh, fetched, mine, other, flush=False)
        ct.flush(mesh, other)
        return torch.cat([fetched.read(), flag.read()])

    x = torch.tensor([comm.rank + 1], device=comm.device)
    # Rank 0 does not compile, so a call on a constant fails if the compiler makes it too.
    assert (compiled(step) if comm.rank else step)(x).tolist() == [other + 2, 7 + other]
    comm.barrier()

    def direct(x):
        mesh.put(words[1], words[2], other, signal=True)
        mesh.wait(other)
        comm.barrier()
        return mesh.words[1] + x

    with pytest.raises(Exception, match="ccomm.torch.Buffer"):
        compiled(direct)(x)
    assert compiled(direct, fullgraph=False)(x).item() == 7 + comm.rank + x.item()
    with pytest.raises(ccomm.InvalidArgument, match="Buffer"):
        ct.put(mesh, words[1], words[0], other)


def test_a_mesh_enters_a_graph_only_through_buffers(ranks):
    ranks(2, gets_and_values)


def broken_graphs(comm):
    def untraceable(x):
        torch._dynamo.graph_break()
        return x

    def step(x):
        comm.all_reduce(untraceable(x + 1), out=x)
        comm.check()
        if comm.device == "cpu":
            return torch.from_numpy(comm.all_gather(x.numpy()))
        return comm.all_gather(x, stream=torch.cuda.current_stream())

    assert_same_as_eager(step, numbers(comm, 3), fullgraph=False)
    x = numbers(comm, 3)
    with pytest.raises(TypeError, match="out must have the type"):
        compiled(lambda: comm.all_reduce(x, out=x.double()), fullgraph=False)()


def test_what_cannot_be_traced_runs_between_graphs(ranks):
    ranks(2, broken_graphs)


def gradients(comm):
    def loss(x):
        y = ct.all_gather(comm, x.t()).sin() * (comm.rank + 1)
        y = ct.all_to_all(comm, y).cos()
        y = ct.reduce_scatter(comm, y, "avg").square()
        return (ct.all_reduce(comm, y).tanh() * (comm.rank + 2)).sum()

    def all_losses(xs):
        ys = [torch.cat([x.t() for x in xs]).sin() * (rank + 1) for rank in range(2)]
        ys = [torch.cat([y.chunk(2)[rank] for y in ys]).cos() for rank in range(2)]
        ys = (sum(ys) / 2).square().chunk(2)
        return sum((sum(ys).tanh() * (rank + 2)).sum() for rank in range(2))

    run = compiled(loss, dynamic=True)
    for function, rows in ((loss, 3), (run, 3), (run, 5)):
        xs = [numbers(comm, rows, 4, rank=rank).requires_grad_() for rank in range(2)]
        expected = torch.autograd.grad(all_losses(xs), xs[comm.rank])
        assert_close(torch.autograd.grad(function(xs[comm.rank]), xs[comm.rank]), expected)


def test_gradients_are_those_of_the_sum_of_all_losses(ranks):
    ranks(2, gradients)


def refused_gradients(comm):
    x = numbers(comm, 2, 4).requires_grad_()
    with pytest.raises(ccomm.Unsupported, match="no gradient"):
        ct.all_reduce(comm, x, "max")
    with pytest.raises(Exception, match="no gradient"):
        compiled(lambda x: comm.all_reduce_rms_norm(x * 2, x[0]))(x)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), x.detach())
        with pytest.raises(ccomm.Unsupported, match="forward-mode"):
            ct.all_reduce(comm, dual)
    with torch.no_grad():
        assert_close(ct.all_reduce(comm, x, "max"), x)


def test_a_gradient_that_would_be_wrong_is_refused(ranks):
    ranks(1, refused_gradients)


def captured(comm):
    def step(x):
        return ct.all_gather(comm, comm.all_reduce(x + 1))

    x = torch.zeros(4, device=comm.device)
    step(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(x)
    automatic = compiled(step, "inductor", mode="reduce-overhead")
    for value in range(4):
        expected = torch.full((8,), 2.0 * value + 2, device=comm.device)
        x.fill_(value)
        graph.replay()
        assert_close(out, expected)
        assert_close(automatic(x), expected)


def test_operators_replay_in_cuda_graphs(ranks, device):
    if device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    ranks(2, captured, timeout=200)
