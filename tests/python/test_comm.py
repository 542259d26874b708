"""How ranks meet, regroup and end: by closing, by the collector, by Ctrl-C, by fork and by exit."""

import copy
import datetime
import gc
import math
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
import threading
import time

import numpy
import pytest
import torch

import ccomm


@pytest.fixture
def script(launch):
    """Runs code on CPU ranks that have NumPy and no torch, so that they start quickly."""
    header = "import ccomm, gc, numpy, os, signal, sys, threading, time\n"
    return lambda size, code, **options: launch(
        size, "-c", header + textwrap.dedent(code), env={"CUDA_VISIBLE_DEVICES": ""}, **options
    )


def test_importing_loads_no_framework_and_no_nccl(launch):
    code = "import ccomm, sys; print(open('/proc/self/maps').read(), *sys.modules)"
    [loaded] = launch(1, "-c", code)
    assert "libccomm_collectives" in loaded
    assert not {"torch", "numpy", "triton", "cuda", "cupy"} & set(loaded.split())
    assert "libnccl" not in loaded and "libccomm_nccl" not in loaded and "libcuda" not in loaded


def test_ranks_follow_the_launcher(script):
    code = "comm = ccomm.Comm(); print(comm, comm.exchange('é' * comm.rank))"
    assert script(2, code) == [f"<ccomm.Comm: rank {r} of 2 on cpu> ['', 'é']\n" for r in range(2)]


def join_through_torch(comm, path):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=comm.rank, world_size=comm.size)
    try:
        group = dist.new_group([1, 2])
        if comm.rank == 0:
            with pytest.raises(TypeError, match="that this rank is in"):
                ccomm.Comm(group)
            return None
        with ccomm.Comm(group=group, device=torch.device(comm.device)) as pair:
            return pair.rank, pair.exchange(comm.rank)
    finally:
        comm.barrier()
        dist.destroy_process_group()


def test_ranks_meet_in_a_group_of_torch(ranks, tmp_path):
    assert ranks(3, join_through_torch, tmp_path / "store") == [None, (0, [1, 2]), (1, [1, 2])]


def test_ranks_meet_in_a_communicator_of_mpi4py():
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    code = """
        import ccomm
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        comm = ccomm.Comm(MPI.COMM_WORLD.Split(0, -rank), device="cpu")
        assert (comm.rank, comm.exchange(rank)) == (1 - rank, [1, 0])
    """
    local = "--mca btl self,vader --mca oob_tcp_if_include lo --bind-to none".split()
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", "2"]
    subprocess.run([*mpirun, sys.executable, "-c", textwrap.dedent(code)], check=True, timeout=200)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "like 'cuda:1'"),
        ({"device": "cuda:99"}, ccomm.Error, "GPU|CUDA|cuda"),
        ({"rank": 0}, ValueError, "both rank and size"),
        ({"rank": 2, "size": 2}, ValueError, "rank must be from 0 to 1"),
        ({"id": b"short", "rank": 0, "size": 1}, ValueError, "new_id"),
        ({"address": "nonsense", "rank": 0, "size": 2}, ValueError, "nonsense"),
        ({"address": ("localhost", 1), "rank": 0, "size": 2}, TypeError, "host:port"),
        ({"group": "world"}, TypeError, "group must be"),
        ({"timeout": 0}, ValueError, "above 0 seconds"),
        ({"timeout": math.nan}, ValueError, "above 0 seconds"),
        ({"timeout": "10s"}, TypeError, "number of seconds"),
        ({"link": "ib"}, ValueError, "'verbs'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ccomm.Comm(**{"device": "cpu", **options})


def test_a_lone_rank_needs_no_launcher():
    options = {"timeout": datetime.timedelta(minutes=1), "setup_timeout": math.inf}
    with ccomm.Comm(device="cpu", collectives=False, **options) as comm:
        assert (comm.rank, comm.size) == (0, 1) and copy.deepcopy([comm])[0] is comm
        with pytest.raises(ValueError, match="collectives=False"):
            comm.all_reduce(numpy.ones(1))
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            pickle.dumps(comm)
        tensor = comm.empty(3, "float32")
    tensor += 1
    assert tensor.tolist() == [1, 1, 1]
    for call in [comm.barrier, comm.mesh, comm.check, lambda: comm.all_reduce(tensor)]:
        with pytest.raises(ccomm.InvalidArgument, match="communicator is closed"):
            call()
    comm.abort()
    comm.close()


def regroup(comm):
    child = comm.split(None if comm.rank == 1 else 0, key=-comm.rank)
    comm.barrier()
    comm.close()
    if child:
        with child:
            return child.all_gather(torch.tensor(comm.rank, device=comm.device)).tolist()


def test_a_child_outlives_its_parent(ranks):
    assert ranks(3, regroup) == [[2, 0], None, [2, 0]]


def test_survivors_shrink_and_go_on(script):
    done = script(
        3,
        """
        comm = ccomm.Comm()
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.all_reduce(numpy.ones(4))
        except ccomm.PeerLost as error:
            print(error.peer is not None)
        while not comm.lost_ranks():
            time.sleep(0.01)
        comm.abort()
        print(comm.shrink(comm.lost_ranks()).all_reduce(numpy.ones(1)))
        """,
        check=False,
    )
    assert [(one.returncode, one.stdout) for one in done[::2]] == [(0, "True\n[2.]\n")] * 2


# Rank 1 makes no matching call.
BLOCKING_CALLS = """
    comm = ccomm.Comm(timeout=float("inf"), setup_timeout=float("inf"))
    calls = [
        lambda child, mesh: ccomm.Comm(id=ccomm.new_id(), rank=0, size=2, setup_timeout=1000),
        lambda child, mesh: child.split(0),
        lambda child, mesh: child.barrier(),
        lambda child, mesh: child.mesh(),
        lambda child, mesh: child.all_reduce(numpy.ones(4)),
        lambda child, mesh: child.receive(numpy.ones(4), 1),
        lambda child, mesh: mesh.wait(1),
    ]
    for call in calls:
        child = comm.split(0)
        mesh = child.mesh()
        comm.barrier()
        if comm.rank == 0:
            try:
                # The timer's thread runs only if the call has released the GIL.
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                call(child, mesh)
            except KeyboardInterrupt:
                print("interrupted")
        comm.barrier()
        child.close()
"""


def test_ctrl_c_ends_every_blocking_call(script):
    assert script(2, BLOCKING_CALLS) == ["interrupted\n" * 7, ""]


def close_beside_a_blocked_thread(comm):
    errors = []

    def wait():
        try:
            comm.barrier()
        except ccomm.Error as error:
            errors.append(error)

    with comm.split(0) as other:
        if comm.rank == 0:
            thread = threading.Thread(target=wait)
            thread.start()
            while not comm._core._callers:
                time.sleep(0.001)
            comm.close()
            thread.join()
            assert errors
        other.barrier()


def test_closing_ends_another_threads_call(ranks):
    ranks(2, close_beside_a_blocked_thread, setup_timeout=math.inf)


def footprint():
    gc.collect()
    ccomm.Comm(device="cpu", collectives=False).close()
    with open("/proc/self/maps") as maps:
        shared = sum("memfd:" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), shared


def test_collected_objects_leave_nothing_behind():
    def use():
        comm = ccomm.Comm(device="cpu")
        mesh = comm.mesh(a=comm.empty(8, torch.float), b=numpy.zeros(8), c=ccomm.Counters())
        moe = comm.moe(experts=1, top_k=1, hidden=8, max_tokens=1, dtype="float16")
        cycle = [mesh, mesh.handle("a"), moe, comm.register(mesh.a), comm.split(0)]
        cycle.append(cycle)
        return cycle

    use()
    before = footprint()
    kept = use()
    assert footprint() > before
    del kept
    assert footprint() == before


def test_a_forked_child_neither_uses_nor_ends_the_communicator(script):
    outputs = script(
        2,
        """
        comm = ccomm.Comm()
        mesh = comm.mesh(a=comm.empty(4, "int32"))
        mesh.a[:] = 7
        if os.fork() == 0:
            for call in [comm.barrier, lambda: comm.all_reduce(mesh.a), lambda: mesh.signal(0)]:
                try:
                    call()
                except ccomm.InvalidArgument as error:
                    print("forked" in str(error))
            comm.close()
            print(ccomm.Comm(id=ccomm.new_id(), rank=0, size=1).all_reduce(numpy.ones(1)))
            sys.exit()
        assert os.wait()[1] == 0
        print(comm.all_reduce(mesh.a))
        """,
    )
    assert all(text.endswith("True\nTrue\nTrue\n[1.]\n[14 14 14 14]\n") for text in outputs), (
        outputs
    )


def test_exit_waits_neither_for_peers_nor_for_blocked_threads(script):
    first, second = script(
        2,
        """
        comm = ccomm.Comm(timeout=float("inf"))
        mesh = comm.mesh(a=comm.empty(4, "int32"))
        theirs = mesh.peer(1 - comm.rank).a
        if comm.rank == 0:
            threading.Thread(target=comm.receive, args=(mesh.a, 1), daemon=True).start()
            while not comm._core._callers:
                time.sleep(0.001)
            raise LookupError
        mesh.wait(0)
        """,
        check=False,
    )
    assert first.returncode == 1 and "LookupError" in first.stdout
    assert second.returncode == 1 and "ccomm.PeerLost" in second.stdout


def test_a_peer_that_has_finished_is_no_failure(script):
    assert script(
        2,
        """
        comm = ccomm.Comm()
        mesh = comm.mesh(a=comm.empty((2, 4), "int32"), kind="port")
        mesh.a[:] = comm.rank
        comm.barrier()
        if comm.rank == 0:
            mesh.put(mesh.a[1], mesh.a[0], 1, signal=True)
            os._exit(0)
        while not comm.lost_ranks():
            time.sleep(0.01)
        mesh.wait(0)
        comm.synchronize()
        print(mesh.a[1])
        """,
    ) == ["", "[0 0 0 0]\n"]
