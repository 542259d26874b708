"""Triton kernels that communicate. CPU ranks run them under Triton's interpreter."""

import contextlib
import ctypes
import io
import operator
import os
import pathlib
import runpy
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import ccomm

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
cl = pytest.importorskip("ccomm.triton")
kernels = pytest.importorskip("triton_kernels")

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "python"


def pytest_generate_tests(metafunc):
    """Triton reads this when it is imported, so it is set before any test starts a rank."""
    if metafunc.config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def interpreted(device):
    if device != "cpu":
        pytest.skip("it tests the interpreter, which serves CPU ranks")


def zeros(comm, count, dtype=torch.int32):
    return comm.empty(count, dtype)


def settle(comm):
    comm.synchronize()
    comm.barrier()


def run_ring(comm, kind, ways):
    grid, programs, n, rounds = (2, 2), 4, 32, 2
    left = (comm.rank - 1) % comm.size
    expected = [left * 100000 + r * 10000 + i for r in range(rounds) for i in range(programs * n)]
    for how in ways:
        mesh = comm.mesh(
            inbox=zeros(comm, programs * n),
            outbox=zeros(comm, programs * n),
            words=zeros(comm, programs, torch.int64),
            flags=ccomm.Counters(programs),
            channels=programs,
            kind=kind,
        )
        seen = zeros(comm, len(expected))
        kernels.ring[grid](
            mesh, mesh.inbox, mesh.outbox, mesh.words, mesh.flags, seen, rounds, HOW=how, N=n
        )
        settle(comm)
        assert seen.tolist() == expected, how


WAYS = ["signal", "poll", "value", "put_add", "add", "get"]


def test_every_way_passes_data_over_memory_channels(ranks):
    ranks(3, run_ring, "memory", [*WAYS, "store"])


def test_every_way_passes_data_over_ports(ranks):
    ranks(2, run_ring, "port", WAYS)


def test_data_passes_between_nodes(ranks, device):
    proxy = None if device == "cpu" else "process"
    ranks(2, run_ring, "auto", ["put_add", "get"], ranks_per_node=1, proxy=proxy)


def describe(comm):
    mesh = comm.mesh(out=zeros(comm, 1 + comm.size))
    kernels.describe[(1,)](out=mesh.out, mesh=mesh)
    settle(comm)
    return mesh.out.tolist()


def test_a_kernel_knows_its_rank_and_which_peers_are_mapped(ranks):
    assert ranks(3, describe, ranks_per_node=2) == [[0, 1, 1, 0], [1, 1, 1, 0], [2, 0, 0, 1]]


def compare(comm, how, value):
    """The word is 5, and stays so."""
    mesh, word = comm.mesh(), zeros(comm, 1, torch.int64).fill_(5)
    comm.set_timeout(0.005)
    try:
        kernels.compare[(1,)](mesh, word, value, how)
        comm.synchronize()
    except ccomm.Timeout:
        return False
    return True


@pytest.mark.parametrize(
    "how, name", {"==": "eq", "!=": "ne", ">=": "ge", ">": "gt", "<=": "le", "<": "lt"}.items()
)
def test_each_comparison_means_what_it_says(ranks, how, name):
    for value in (4, 5, 6, -1):
        expected = getattr(operator, name)(5, value % 2**64)
        assert ranks(1, compare, how, value, collectives=False) == [expected], value


def last_adds(comm):
    mesh = comm.mesh(first=ccomm.Counters(2), second=ccomm.Counters(2, use_slots=True))
    arrivals, out = zeros(comm, 1, torch.int64), zeros(comm, 3, torch.int64)
    kernels.last_adds[(5,)](mesh, arrivals, mesh.first, mesh.second, out, 2**40 + 3)
    settle(comm)
    return out.tolist(), arrivals.item()


def test_the_last_program_adds_for_all_and_reads_the_total(ranks):
    assert ranks(2, last_adds) == [([2**41 + 6, 0, 1], 0)] * 2


def wait_for_all_programs(comm, programs):
    mesh, out = comm.mesh(flags=ccomm.Counters()), zeros(comm, programs)
    kernels.wait_for_all_programs[(programs,)](mesh, mesh.flags, out)
    settle(comm)
    return out.tolist()


def test_programs_may_wait_for_later_ones_of_any_rank(ranks):
    assert ranks(2, wait_for_all_programs, 12) == [list(range(1, 13))] * 2


def spin_for_all_programs(comm, atomic):
    out = zeros(comm, 4)
    kernels.spin_for_all_programs[(4,)](comm.mesh(), zeros(comm, 2), out, atomic)
    return out.tolist()


@pytest.mark.parametrize("atomic", [True, False])
def test_programs_may_poll_for_later_ones_by_themselves(ranks, atomic):
    assert ranks(1, spin_for_all_programs, atomic) == [[1, 2, 3, 4]]


def exceed_the_waiting_programs(comm):
    with mock.patch("ccomm.triton._interpreter.MAX_WAITING_PROGRAMS", 1):
        with pytest.raises(ccomm.Timeout, match="no more programs while 1 wait, and 2 .* fewer"):
            wait_for_all_programs(comm, 3)


def test_a_timeout_names_the_limit_of_waiting_programs(ranks, interpreted):
    ranks(1, exceed_the_waiting_programs, timeout=0.05, collectives=False)


def as_threads(_, function, *arguments):
    id = ccomm.new_id()

    def rank(number):
        with ccomm.Comm(id=id, rank=number, size=2, device="cpu", collectives=False) as comm:
            return function(comm, *arguments)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


def test_threads_may_be_ranks(ranks, interpreted):
    assert ranks(1, as_threads, wait_for_all_programs, 2) == [[[1, 2], [1, 2]]]


def overlap(comm, is_plain_first):
    """The second kernel starts during the first one's first program, and ends after that kernel."""
    order = [kernels.number, kernels.number_plainly][:: -1 if is_plain_first else 1]
    first, second = zeros(comm, 2), zeros(comm, 3)
    started, overlapped, ended = (threading.Event() for _ in range(3))

    def pause(announce, until):
        return lambda: (announce.set(), until.wait(60))

    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(order[0][(2,)], first, pause(started, overlapped))
        launch.add_done_callback(lambda _: ended.set())
        started.wait(60)
        order[1][(3,)](second, pause(overlapped, ended))
        launch.result()
    return first.tolist(), second.tolist()


@pytest.mark.parametrize("is_plain_first", [False, True])
def test_a_plain_kernel_may_run_in_another_thread(ranks, interpreted, is_plain_first):
    assert ranks(1, overlap, is_plain_first) == [([20, 21], [30, 31, 32])]


def time_out(comm):
    mesh, started = comm.mesh(), zeros(comm, 1)
    if comm.rank == 0:
        comm.set_timeout(0.05)
        with pytest.raises(ccomm.Timeout, match="signal 1 from rank 1") as caught:
            kernels.wait_for[(1,)](mesh, 1, started)
            comm.synchronize()
        assert caught.value.peer == 1
        fresh = zeros(comm, 1)
        with pytest.raises(ccomm.Timeout):
            kernels.wait_for[(1,)](mesh, 1, fresh)
        assert (started.item(), fresh.item()) == (1, 0)
    comm.barrier(synchronize=False)


def test_a_wait_times_out_and_later_launches_raise(ranks):
    ranks(2, time_out)


def read_in_vain(comm, failure):
    """Rank 0 reads a counter until it is 1, and nobody adds. Gives its error."""
    mesh = comm.mesh(flags=ccomm.Counters(), channels=2)
    if comm.rank == 0 and comm.device != "cpu":
        kernels.read_until[(1,)](mesh, mesh.flags, 1)
    comm.barrier(synchronize=False)
    if comm.rank == 1:
        return comm.abort() if failure == "lost peer" else None
    if comm.device != "cpu":
        with pytest.raises(ccomm.Error) as caught:
            comm.synchronize()
        return caught.type
    # The interpreter would raise by itself, where a GPU has only the result to go by.
    from ccomm.triton._interpreter import _flat_function

    table, flags, read = mesh.scalar, mesh.flags.scalar, _flat_function("read_counter", 2)
    assert failure == "lost peer" or not any(read(table, flags) for _ in range(200))
    if failure == "abort":
        comm.abort()
    elif failure == "timeout":
        comm.set_timeout(0.005)
        _flat_function("wait", 3)(table, 0, 1)
    deadline = time.monotonic() + 60
    while (seen := read(table, flags + (failure == "no counter"))) < 1:
        assert time.monotonic() < deadline
    assert seen == read(table, flags) == 2**63 - 1
    with pytest.raises(ccomm.Error) as caught:
        comm.check()
    return caught.type


def test_a_loop_that_reads_a_counter_ends_when_a_peer_is_lost(ranks):
    assert ranks(2, read_in_vain, "lost peer", collectives=False)[0] is ccomm.PeerLost


@pytest.mark.parametrize(
    "failure, error",
    [("abort", ccomm.Aborted), ("timeout", ccomm.Timeout), ("no counter", ccomm.InvalidArgument)],
)
def test_a_loop_that_reads_a_counter_ends_after_a_failure(ranks, interpreted, failure, error):
    assert ranks(1, read_in_vain, failure, collectives=False) == [error]


def interrupt(comm, spins):
    mesh, word = comm.mesh(), zeros(comm, 2)
    word[1] = 1

    def press_ctrl_c():
        while not word[0]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        if spins:
            kernels.spin_for_all_programs[(1,)](mesh, word, zeros(comm, 1), False)
        else:
            kernels.wait_for[(1,)](mesh, 0, word)
    signal.signal(signal.SIGINT, handler)
    workers = [thread for thread in threading.enumerate() if thread.name == "ccomm-program"]
    for worker in workers:
        worker.join(60)
    return [worker.name for worker in workers if worker.is_alive()]


@pytest.mark.parametrize("spins", [False, True])
def test_ctrl_c_ends_a_kernel(ranks, interpreted, spins):
    assert ranks(1, interrupt, spins, timeout=3600) == [[]]


def close_during_a_kernel(comm):
    mesh, started = comm.mesh(), zeros(comm, 1)
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(kernels.wait_for[(1,)], mesh, 0, started)
        while not started.item():
            time.sleep(0.001)
        with contextlib.suppress(ccomm.Aborted):
            comm.close()
        assert isinstance(launch.exception(), ccomm.Aborted | ccomm.InvalidArgument)


def test_closing_the_communicator_ends_another_threads_kernel(ranks, interpreted):
    ranks(1, close_during_a_kernel, timeout=3600)


LARGE = 1 << 17  # So many elements do not fit in the sink.


def commit(comm, mistake, kind):
    """Rank 0 makes a mistake. Gives a rank's error, and whether its tensors were written to."""
    x = zeros(comm, 2 * LARGE + 1)[(mistake == "skewed") * comm.rank :]
    short = zeros(comm, 8 - 4 * comm.rank)
    mesh = comm.mesh(x=x, short=short, flags=ccomm.Counters(3), kind=kind)
    other, outside = comm.mesh(flags=ccomm.Counters(3)), zeros(comm, 4).fill_(7)
    kernel, *arguments = {
        "pointer": (kernels.store_to, 1, x, 0, 4),
        "large pointer": (kernels.store_to, 1, x, 0, LARGE),
        "skewed": (kernels.store_to, 1, x, 0, 4),
        "pointer past the end": (kernels.store_to, 1, x, 2 * LARGE, 2),
        "large pointer past the end": (kernels.store_to, 1, x, LARGE + 2, LARGE),
        "pointer past the peer's end": (kernels.store_to, 1, short, 0, 5),
        "pointer outside": (kernels.store_to, 1, outside, 0, 4),
        "pointer to no rank": (kernels.store_to, 2**32 + 1, x, 0, 4),
        "put past the peer's end": (kernels.put_to, 1, short, 2, outside, 3),
        "put past the source's end": (kernels.put_to, 1, x, 0, short, 9),
        "put outside": (kernels.put_to, 1, outside, 0, short, 1),
        "put from outside": (kernels.put_to, 1, x, 0, outside, 4),
        "negative count": (kernels.put_to, 1, x, 0, outside, -1),
        "count that wraps": (kernels.put_to, 1, x, 0, outside, 2**62 + 1),
        "negative count that wraps": (kernels.put_to, 1, x, 0, outside, 1 - 2**62),
        "put to no rank": (kernels.put_to, -1, x, 0, outside, 4),
        "no such counter": (kernels.add_to, 1, mesh.flags, 3),
        "negative counter": (kernels.add_to, 1, mesh.flags, -1),
        "foreign counter": (kernels.add_to, 1, other.flags.scalar, 0),
        "too few channels": (kernels.put_to, 1, x, 0, short, 4),
    }[mistake]
    message = None
    if comm.rank == 0:
        with pytest.raises(ccomm.InvalidArgument) as caught:
            kernel[(1 + (mistake == "too few channels"),)](mesh, *arguments)
            comm.synchronize()
        message = str(caught.value)
    comm.barrier(synchronize=False)
    return message, bool(x.any() or short.any() or (outside != 7).any())


@pytest.mark.parametrize(
    "mistake, kind, message",
    [
        ("pointer", "nodes", "not mapped"),
        ("large pointer", "nodes", "not mapped"),
        ("skewed", "auto", "multiples of 16"),
        ("pointer past the end", "auto", "8 bytes are out of range"),
        ("large pointer past the end", "auto", "524288 bytes are out of range"),
        ("pointer past the peer's end", "auto", "rank 1's region has 16"),
        ("pointer outside", "auto", "the pointer is out of range"),
        ("pointer to no rank", "auto", "there is no rank"),
        ("put past the peer's end", "auto", "the remote ref has 8"),
        ("put past the source's end", "port", "the local ref has 32"),
        ("put outside", "auto", "the pointer is out of range"),
        ("put from outside", "port", "unregistered"),
        ("negative count", "auto", "out of range"),
        ("count that wraps", "auto", "out of range"),
        ("negative count that wraps", "auto", "out of range"),
        ("put to no rank", "auto", "there is no rank"),
        ("no such counter", "auto", "no counter 3: the array has 3"),
        ("negative counter", "auto", "no counter 4294967295: the array has 3"),
        ("foreign counter", "auto", "no counter 0"),
        ("too few channels", "auto", "the mesh has 1 channels"),
    ],
)
def test_a_mistake_is_reported_and_writes_nothing(ranks, device, mistake, kind, message):
    options = {"ranks_per_node": 1} if kind == "nodes" else {}
    kind = "auto" if kind == "nodes" else kind
    (error, wrote_own), (_, wrote_peer) = ranks(
        2, commit, mistake, kind, collectives=False, **options
    )
    assert message in error
    assert not wrote_peer
    # A GPU goes on after the error, and the sink is too short for these stores.
    assert wrote_own == (device != "cpu" and mistake.startswith("large pointer"))


def point_at_an_unmapped_peer(comm, count):
    """A GPU goes on after the error, so this calls what the interpreter would have stopped at."""
    from ccomm.triton._interpreter import _flat_function

    mesh = comm.mesh(x=zeros(comm, 2 * LARGE), longer=zeros(comm, 3 * LARGE), channels=2)
    if comm.rank == 0:
        table, own = mesh.scalar, mesh.x.data_ptr() + 4
        address = _flat_function("pointer", 4)(table, 2, own, 4 * count)
        places = {LARGE: own, 2 * LARGE: mesh.longer.data_ptr() + 4}
        assert address % 16 == 4 and address == places.get(min(count, 2 * LARGE), address)
        ctypes.memset(address, 1, 4 * min(max(count, 1), 2 * LARGE))
        assert (mesh.x.any(), mesh.longer.any()) == (count == LARGE, count > LARGE)
        signal = _flat_function("signal", 3)
        assert all(signal(table, rank, channel) for rank in range(3) for channel in range(2))
        with pytest.raises(ccomm.InvalidArgument) as caught:
            comm.check()
        assert caught.value.peer == 2
    comm.barrier(synchronize=False)


@pytest.mark.parametrize("count", [-1, 256, LARGE, 2 * LARGE, 2**40])
def test_a_failed_pointer_leads_to_memory_and_stops_signals_to_all(ranks, interpreted, count):
    ranks(3, point_at_an_unmapped_peer, count, ranks_per_node=2, collectives=False)


def put_from_outside(comm):
    mesh, source = comm.mesh(x=zeros(comm, 4), kind="memory"), zeros(comm, 3).fill_(7)
    kernels.put_to[(1,)](mesh, 0, mesh.x, 1, source, 3)
    kernels.put_to[(1,)](mesh, 0, mesh.x, 4, source, 0)
    comm.synchronize()
    return mesh.x.tolist()


def test_a_memory_channel_takes_any_source_and_an_empty_put_at_the_end(ranks):
    assert ranks(1, put_from_outside) == [[0, 7, 7, 7]]


def replay(comm):
    mesh = comm.mesh(x=zeros(comm, 4), source=zeros(comm, 4))
    arguments = (mesh, 1 - comm.rank, mesh.x, 0, mesh.source, 4)
    kernels.put_to[(1,)](*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.put_to[(1,)](*arguments)
    mesh.source.fill_(comm.rank + 1)
    graph.replay()
    settle(comm)
    return mesh.x.tolist()


def test_a_launch_can_be_captured(ranks, device):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    assert ranks(2, replay) == [[2] * 4, [1] * 4]


def refuse_arguments(comm):
    mesh = comm.mesh(x=zeros(comm, 1), flags=ccomm.Counters())
    x, flags = mesh.x, mesh.flags
    with pytest.raises(TypeError, match="give the kernel mesh.NAME"):
        kernels.add_to[(1,)](mesh, 0, ccomm.Counters(), 0)
    with pytest.raises(TypeError, match="takes the mesh itself"):
        kernels.add_to[(1,)](mesh.handle(), 0, flags, 0)
    with pytest.raises(Exception, match="must be a mesh from comm.mesh"):
        kernels.add_to[(1,)](0, mesh, flags, 0)
    with pytest.raises(ccomm.InvalidArgument, match="only with their own mesh"):
        kernels.add_to[(1,)](comm.mesh(), 0, flags, 0)
    comm.check()
    mesh.close()
    with pytest.raises(ccomm.InvalidArgument, match="the mesh is closed"):
        kernels.wait_for[(1,)](mesh, 0, x)


def test_a_launch_refuses_wrong_arguments(ranks):
    ranks(1, refuse_arguments)


def configs(*blocks):
    return [triton.Config({"BLOCK": block}) for block in blocks]


def tune(comm):
    """By its own clock each rank would choose another block, and neither 32."""
    milliseconds = [{16: 1, 32: 3, 64: 9}, {16: 9, 32: 3, 64: 1}][comm.rank]
    tuned = cl.autotune(configs(16, 32, 64), key=[], trials=2)(kernels.count_launches)
    mesh, log = comm.mesh(flags=ccomm.Counters()), zeros(comm, (8, 2))

    def event(_):
        elapsed = milliseconds[tuned.best_config.kwargs["BLOCK"]]
        return mock.Mock(elapsed_time=lambda _: elapsed)

    states = []
    with mock.patch("ccomm.triton._autotune._event", event):
        for step in range(8):
            tuned[(1,)](mesh, mesh.flags, log, step)
            states.append(tuned.is_tuned)
    settle(comm)
    return log[:, 0].tolist(), states


def test_ranks_tune_in_step_and_choose_alike(ranks):
    assert ranks(2, tune) == [([16, 32, 64, 16, 32, 64, 32, 32], [False] * 6 + [True] * 2)] * 2


def tune_by_the_clock(comm):
    tuned = cl.autotune(configs(16, 32), key=[], trials=1)(kernels.count_launches)
    mesh, log = comm.mesh(flags=ccomm.Counters()), zeros(comm, (3, 2))
    for step in range(3):
        tuned[(1,)](mesh, mesh.flags, log, step)
        settle(comm)
    assert all(milliseconds > 0 for milliseconds in tuned.configs_timings.values())
    return log.tolist()


def test_tuning_launches_a_kernel_once_for_each_call(ranks):
    first, second = ranks(2, tune_by_the_clock)
    assert first == second and first[:2] == [[16, 1], [32, 2]] and first[2][1] == 3


def tune_in_threads(_):
    """Two threads share a tuner, and prune at the same time. Only one finishes its trials."""
    together, pruned = threading.Barrier(2, timeout=60), []

    def estimate(step, BLOCK, **_):
        together.wait()
        pruned.append((threading.get_ident(), step))
        return BLOCK

    pruning = {"perf_model": estimate, "top_k": 2}
    tuned = cl.autotune(configs(16, 32, 64), key=[], trials=1, prune_configs_by=pruning)(
        kernels.count_launches
    )

    def rank(_):
        comm = ccomm.Comm(device="cpu", id=ccomm.new_id(), rank=0, size=1, collectives=False)
        with comm:
            mesh, log = comm.mesh(flags=ccomm.Counters()), zeros(comm, (8, 2))
            # The threads begin at different steps, and make different numbers of launches.
            first = together.wait()
            kernels.add_to[(first,)](mesh, 0, mesh.flags, 0)
            for step in range(first, 3):
                tuned[(1,)](mesh, mesh.flags, log, step)
            together.wait()
            assert {step for thread, step in pruned if thread == threading.get_ident()} == {first}
            return first, tuned.is_tuned

    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(rank, range(2)))


def test_each_thread_has_its_own_state_of_tuning(ranks, interpreted):
    assert ranks(1, tune_in_threads) == [{0: True, 1: False}]


def tune_different_keys(comm):
    tuned = cl.autotune(configs(16, 32), key=["step"])(kernels.count_launches)
    mesh = comm.mesh(flags=ccomm.Counters())
    with pytest.raises(ccomm.Mismatch, match="with the same key"):
        tuned[(1,)](mesh, mesh.flags, zeros(comm, 4), comm.rank)


def test_ranks_that_tune_for_different_keys_are_refused(ranks):
    ranks(2, tune_different_keys)


def refuse_tritons_tuner(_):
    wrapped = triton.heuristics({})(kernels.count_launches)
    for kernel in (kernels.count_launches, wrapped):
        with pytest.raises(TypeError, match="Use ccomm.triton.autotune"):
            triton.autotune(configs(16, 32), key=[])(kernel)
    triton.autotune(configs(16), key=[])(kernels.count_launches)


def test_tritons_own_tuner_is_refused_if_it_has_a_choice(ranks):
    refuse_tritons_tuner(None)
    ranks(1, refuse_tritons_tuner)


def test_the_first_kernel_passes_numbers_to_the_next_rank(launch):
    first, second = launch(2, EXAMPLES / "first_kernel.py")
    assert "rank 0 got [100, 101, 102, 103]" in first
    assert "rank 1 got [0, 1, 2, 3]" in second


def test_the_fused_gemm_gives_pytorchs_product(launch):
    for output in launch(2, EXAMPLES / "gemm_reduce_scatter.py"):
        assert "by stores" in output and "by puts" in output


def gemm_over_ports(comm):
    check = runpy.run_path(str(EXAMPLES / "gemm_reduce_scatter.py"))["check"]
    return check(comm, 128 * comm.size, 128, 64, "puts", "port")


def test_the_fused_gemm_works_over_ports(ranks):
    assert max(ranks(3, gemm_over_ports)) < 0.03


def launch_the_gemm(comm):
    """Gives the kernels that are launched at first, and those that the first call launches."""
    example, launched = runpy.run_path(str(EXAMPLES / "gemm_reduce_scatter.py")), []
    for name in ("gemm_scatter", "reduce_tiles", "meet"):
        example[name].add_pre_run_hook(lambda *_, name=name, **__: launched.append(name))
    layer = example["GemmReduceScatter"](comm, 128, 128, 64, "puts")
    at_first = launched.copy()
    layer(zeros(comm, (128, 64), torch.float16), zeros(comm, (64, 128), torch.float16))
    comm.synchronize()
    return at_first, launched[len(at_first) :]


def test_the_fused_gemm_loads_its_kernels_before_any_waits(ranks):
    assert ranks(1, launch_the_gemm) == [(["gemm_scatter", "reduce_tiles", "meet"],) * 2]


def benchmark(_, name, *options):
    path = str(ROOT / "tools" / "bench" / "python" / name)
    with mock.patch.multiple(sys, argv=[path, *options], path=[*sys.path], stdout=io.StringIO()):
        runpy.run_path(path, run_name="__main__")
        return sys.stdout.getvalue()


def benchmark_the_gemm(comm):
    """A GPU must not draw the interpreter's ranks away from the CPU."""
    options = "--size 256 256 64 --launches 1 --repeats 1".split()
    with mock.patch("torch.cuda.device_count", return_value=torch.cuda.device_count() or 1):
        return benchmark(comm, "triton_gemm.py", *options)


def test_the_gemms_benchmark_checks_its_tiles_and_gives_ratios(ranks):
    (output,) = ranks(1, benchmark_the_gemm)
    assert output.count("x the GEMM alone") == 3


def test_the_signals_benchmark_gives_ratios(ranks, device):
    if device == "cpu":
        pytest.skip("its baseline is a CUDA kernel, which needs a GPU")
    (output,) = ranks(1, benchmark, "triton_signal.py", "--rounds", "10", "--repeats", "1")
    assert output.count("x CUDA") == 5
