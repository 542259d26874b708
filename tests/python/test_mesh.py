"""Meshes: peers' tensors, stream operations, and what keeps their memory alive."""

import gc
import weakref

import pytest
import torch

import ccomm
from ccomm import _lifetime


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def numbered(comm, rank):
    return torch.arange(1000, device=comm.device).float() + 1000 * rank


def rotate(comm, kind, is_plain):
    left, right = neighbours(comm)
    flags = comm.empty(2, torch.int64)
    kv = (
        torch.zeros(3, 1000, device=comm.device) if is_plain else comm.empty((3, 1000), torch.float)
    )
    kv[0] = numbered(comm, comm.rank)
    comm.synchronize()
    with comm.mesh(flags=flags, kv=kv, channels=2, kind=kind) as mesh:
        assert mesh.kv is kv
        mesh.get(kv[2], kv[0], right)
        mesh.put_value(flags[1], -5 - comm.rank, right, channel=1)
        mesh.put(kv[1], kv[0], peer=right, signal=True, channel=1)
        mesh.wait(left, channel=1)
        comm.synchronize()
        assert torch.equal(kv[1], numbered(comm, left))
        assert torch.equal(kv[2], numbered(comm, right))
        assert flags.tolist() == [0, -5 - left]
        comm.barrier()
        return mesh.peer(right).kind


@pytest.mark.parametrize(
    ("size", "kind", "options", "expected"),
    [
        (1, "auto", {}, ["memory"]),
        (3, "auto", {}, ["memory"] * 3),
        (2, "port", {}, ["port"] * 2),
        (3, "auto", {"ranks_per_node": 2}, ["memory", "port", "port"]),
    ],
)
def test_puts_gets_and_values_arrive(ranks, size, kind, options, expected):
    assert ranks(size, rotate, kind, False, **options) == expected


def test_a_later_tensor_that_cannot_be_mapped_gets_ports(ranks, device):
    assert ranks(2, rotate, "auto", True) == ["port" if device == "cpu" else "memory"] * 2


def demand_memory_channels(comm):
    mapped, plain = comm.empty(4, torch.float), torch.zeros(4)
    for tensors in [{"a": mapped, "b": plain}, {"a": plain, "b": mapped}]:
        with pytest.raises(ccomm.Unsupported, match="map"):
            comm.mesh(kind="memory", **tensors)
    with pytest.raises(ccomm.Unsupported, match=r"comm\.empty"):
        _ = comm.mesh(a=plain).peer(1 - comm.rank).a


def test_an_unmapped_tensor_is_an_error_and_no_address(ranks):
    ranks(2, demand_memory_channels, device="cpu")


def store_into_peer(comm):
    other = 1 - comm.rank
    mesh = comm.mesh(
        inbox=comm.empty((1 + comm.rank, 4), torch.bfloat16), none=comm.empty(0, torch.int8)
    )
    theirs = mesh.peer(other).inbox
    assert theirs.shape == (1 + other, 4) and theirs.dtype == torch.bfloat16
    assert mesh.peer(other).none.shape == (0,)
    queued = len(_lifetime._garbage)
    for _ in range(100):
        assert mesh.peer(other).inbox.data_ptr() == theirs.data_ptr()
    assert len(_lifetime._garbage) < queued + 50, "views that are gone must not pile up"
    theirs.fill_(comm.rank + 1)
    mesh.signal(other)
    mesh.wait(other)
    comm.synchronize()
    assert (mesh.inbox == other + 1).all()
    comm.barrier()
    comm.close()
    del mesh
    gc.collect()
    assert (theirs[0] == comm.rank + 1).all()


def test_a_peers_tensor_has_its_shape_and_outlives_the_mesh(ranks):
    ranks(2, store_into_peer)


def drop_meshes(comm):
    tensor = torch.ones(64, device=comm.device)
    memory = weakref.ref(tensor.untyped_storage())
    mesh = comm.mesh(a=tensor)
    tensor.data = torch.zeros(1, device=comm.device)
    del tensor
    if comm.rank == 0:
        del mesh
    gc.collect()
    comm.mesh().close()
    assert memory() is not None, "rank 1 can still use it"
    mesh = None
    comm.mesh().close()
    assert memory() is None


def test_tensors_live_until_every_rank_has_dropped_the_mesh(ranks):
    ranks(2, drop_meshes)


def disagree(comm):
    tensor = comm.empty(8, torch.float)
    for mine in [
        {"ab"[comm.rank]: tensor},
        {"a": tensor.view([torch.float, torch.int32][comm.rank])},
        {"a": ccomm.Counters(1 + comm.rank)},
        {"channels": 1 + comm.rank},
    ]:
        with pytest.raises(ccomm.Mismatch, match="asked for mesh") as caught:
            comm.mesh(**mine)
        assert caught.value.peer == 1 - comm.rank
    names = {"a": tensor, "b": comm.empty(2, torch.int8)}
    mesh = comm.mesh(**dict(sorted(names.items(), reverse=comm.rank == 1)))
    assert mesh.peer(1 - comm.rank).b.shape == (2,)


def test_ranks_that_disagree_are_told_and_can_try_again(ranks):
    ranks(2, disagree)


def misuse(comm):
    other = 1 - comm.rank
    a, b = comm.empty((4, 4), torch.float), comm.empty(4 + 4 * comm.rank, torch.int32)
    with pytest.raises(ccomm.InvalidArgument, match="'put' is reserved"):
        comm.mesh(put=a)
    with pytest.raises(ccomm.InvalidArgument, match="a and b overlap"):
        comm.mesh(a=a, b=a[3])
    mesh = comm.mesh(a=a, b=b, flags=ccomm.Counters(3))
    for error, message, call in [
        (ValueError, "not a part of any", lambda: mesh.put(a[0], a[1].clone(), other)),
        (ValueError, "not contiguous", lambda: mesh.put(a[:, 0], a[:, 1], other)),
        (ValueError, "shape", lambda: mesh.put(a[:2], a[2], other)),
        (TypeError, "float32, but target int32", lambda: mesh.put(b[:4], a[0], other)),
        (TypeError, "one int64", lambda: mesh.put_value(b[:2], 1, other)),
        (ValueError, "peer must be from 0 to 1", lambda: mesh.signal(-1)),
        (ValueError, "channel must be from 0 to 0", lambda: mesh.wait(other, channel=1)),
        (ValueError, "several tensors", mesh.handle),
        (ValueError, "nothing named 'c'", lambda: mesh.handle("c")),
        (TypeError, "only kernels read counters", lambda: mesh.flags[1]),
        (TypeError, "only options are channels", lambda: comm.mesh(channel=4)),
        (AttributeError, "'c'", lambda: mesh.peer(other).c),
    ]:
        with pytest.raises(error, match=message):
            call()
    if comm.rank == 1:
        with pytest.raises(ccomm.InvalidArgument, match="16 bytes"):
            mesh.put(b[4:], b[:4], other)
    assert mesh.flags.c_type == "ccomm_counters_t"
    assert mesh.handle("a").numpy().nbytes == len(mesh.handle("b")) == 48
    mesh.signal(other)
    mesh.wait(other)
    comm.barrier()
    mesh.close()
    for call in [lambda: mesh.signal(other), lambda: mesh.a]:
        with pytest.raises(ccomm.InvalidArgument, match="mesh is closed"):
            call()


def test_bad_arguments_are_named_and_harm_nothing(ranks):
    ranks(2, misuse)


def wait_in_vain(comm):
    mesh = comm.mesh(channels=2)
    if comm.rank == 0:
        comm.set_timeout(0.05)
        with pytest.raises(
            ccomm.Timeout, match="from rank 1.*the communicator's timeout"
        ) as caught:
            mesh.wait(1, channel=1)
            comm.synchronize()
        assert caught.value.peer == 1 and caught.value.channel is not None
        with pytest.raises(TimeoutError):
            comm.check()
    comm.barrier()


def test_a_signal_that_is_never_sent_is_a_timeout_with_its_peer(ranks):
    ranks(2, wait_in_vain)
