"""The kernels that test_triton.py runs, and that test_triton_compile.py compiles.

Both import this before the first sets TRITON_INTERPRET, which is meant only for the ranks.
"""

import triton
import triton.language as tl

import ccomm.triton as cl


@triton.jit
def neighbours(mesh):
    """A plain function of Triton may use the language too."""
    return (cl.rank(mesh) + cl.size(mesh) - 1) % cl.size(mesh), (cl.rank(mesh) + 1) % cl.size(mesh)


@cl.jit
def ring(mesh, inbox, outbox, words, flags, seen, rounds, HOW: tl.constexpr, N: tl.constexpr):
    """Each program passes N numbers to the right in each round, and keeps what it gets."""
    left, right = neighbours(mesh)
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    programs = tl.num_programs(0) * tl.num_programs(1)
    inbox += program * N
    outbox += program * N
    for round in range(rounds):
        numbers = cl.rank(mesh) * 100000 + round * 10000 + program * N + tl.arange(0, N)
        tl.store(outbox + tl.arange(0, N), numbers)
        if HOW == "signal":
            cl.put(mesh, right, inbox, outbox, N)
            cl.signal(mesh, right)
            cl.wait(mesh, left)
        elif HOW == "poll":
            cl.put_signal(mesh, right, inbox, outbox, N)
            is_done = cl.poll(mesh, left)
            while not is_done:
                is_done = cl.poll(mesh, left, timeout_ns=1000000)
        elif HOW == "value":
            cl.put(mesh, right, inbox, outbox, N)
            cl.put_value(mesh, right, words + program, round + 1)
            cl.wait_until(mesh, left, words + program, ">", round)
        elif HOW == "put_add":
            cl.put_add(mesh, right, inbox, outbox, N, flags + program, N)
            cl.wait_counter(mesh, flags + program, (round + 1) * N, peer=left)
        elif HOW == "add":
            cl.put(mesh, right, inbox, outbox, N, channel=program)
            cl.add(mesh, right, flags + program)
            cl.wait_counter(mesh, flags + program, round + 1)
        elif HOW == "get":
            cl.barrier(mesh)
            cl.get(mesh, left, inbox, outbox, N)
        elif HOW == "store":
            tl.store(cl.peer_ptr(mesh, right, inbox, N) + tl.arange(0, N), numbers)
            cl.barrier(mesh)
        place = seen + (round * programs + program) * N
        tl.store(place + tl.arange(0, N), tl.load(inbox + tl.arange(0, N)))
        cl.flush(mesh, right)
        cl.barrier(mesh)


@cl.jit
def describe(mesh, out):
    tl.store(out, cl.rank(mesh))
    for peer in tl.static_range(cl.size(mesh)):
        tl.store(out + 1 + peer, cl.is_mapped(mesh, peer))


@cl.jit(do_not_specialize=["value"])
def compare(mesh, word, value, HOW: tl.constexpr):
    cl.wait_until(mesh, cl.rank(mesh), word, HOW, value)


@cl.jit
def read_until(mesh, flags, target):
    seen = cl.read_counter(mesh, flags)
    while seen < target:
        seen = cl.read_counter(mesh, flags)


@triton.jit
def number_plainly(out, PAUSE: tl.constexpr):
    PAUSE()
    tl.store(out + tl.program_id(0), tl.num_programs(0) * 10 + tl.program_id(0))


@cl.jit
def number(out, PAUSE: tl.constexpr):
    number_plainly(out, PAUSE)


@cl.jit
def last_adds(mesh, arrivals, first, second, out, amount):
    if cl.arrive(arrivals, tl.num_programs(0)):
        for peer in range(cl.size(mesh)):
            cl.add(mesh, peer, second + 1, amount)
        cl.wait_counter(mesh, second + 1, amount * cl.size(mesh))
        tl.store(out, cl.read_counter(mesh, second + 1))
        tl.store(out + 1, cl.read_counter(mesh, first + 1))
        tl.atomic_add(out + 2, 1)


@cl.jit
def wait_for_all_programs(mesh, flags, out):
    for peer in range(cl.size(mesh)):
        cl.add(mesh, peer, flags)
    cl.wait_counter(mesh, flags, cl.size(mesh) * tl.num_programs(0))
    tl.store(out + tl.program_id(0), tl.program_id(0) + 1)


@cl.jit
def spin_for_all_programs(mesh, word, out, ATOMIC: tl.constexpr):
    count = tl.atomic_add(word, 1) + 1
    while count < tl.num_programs(0) + tl.load(word + 1):
        count = tl.atomic_add(word, 0) if ATOMIC else tl.load(word, volatile=True)
    tl.store(out + tl.program_id(0), tl.program_id(0) + 1)


@cl.jit
def wait_for(mesh, peer, started):
    tl.store(started, 1)
    cl.wait(mesh, peer)


@cl.jit
def store_to(mesh, peer, x, offset, count):
    remote = cl.peer_ptr(mesh, peer, x + offset, count)
    tl.store(remote, 7)
    tl.store(remote + count - 1, 7)
    cl.signal(mesh, peer)


@cl.jit
def put_to(mesh, peer, target, offset, source, count):
    cl.put_signal(mesh, peer, target + offset, source, count)
    cl.flush(mesh, peer)


@cl.jit
def add_to(mesh, peer, flags, index):
    cl.add(mesh, peer, flags + index)


@cl.jit
def count_launches(mesh, flags, log, step, BLOCK: tl.constexpr):
    left, right = neighbours(mesh)
    cl.add(mesh, right, flags)
    cl.wait_counter(mesh, flags, step + 1, peer=left)
    tl.store(log + 2 * step, BLOCK)
    tl.store(log + 2 * step + 1, cl.read_counter(mesh, flags))


# The kernels below are only compiled.


@cl.jit
def the_other_calls(mesh, x, words, flags):
    """With the examples' calls, these are all."""
    peer = cl.size(mesh) - 1
    cl.put(mesh, peer, x, x, 4, channel=0)
    cl.get(mesh, peer, x, x, 4)
    cl.put_value(mesh, peer, words, cl.read_counter(mesh, flags))
    cl.wait_until(mesh, peer, words, "==", 1)
    cl.flush(mesh, peer)
    if cl.arrive(words, 2) & cl.is_mapped(mesh, peer):
        tl.store(words, cl.poll(mesh, peer, timeout_ns=5))


@cl.jit
def gather_and_multiply(mesh, flags, x, steps, CALL: tl.constexpr):
    block = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        if CALL == "wait":
            cl.wait_counter(mesh, flags, step + 1)
        elif CALL == "add":
            cl.add(mesh, 0, flags)
        elif CALL == "conditional put":
            if step % 4 == 0:
                cl.put_signal(mesh, 0, x, x, 4)
        arrived = tl.load(block + step * 4096)
        total = tl.dot(arrived, arrived, total)
    tl.store(block, total.to(tl.float16))


@cl.jit
def multiply_across_ranks(mesh, flags, x, steps, FLATTENS: tl.constexpr, CALL: tl.constexpr):
    within = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    for tile in tl.range(0, steps, flatten=FLATTENS):
        if CALL == "late add":
            if tile > 0:
                cl.add(mesh, tile - 1, flags)
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            block = x + step * 4096
            if CALL == "inner pointer":
                block = cl.peer_ptr(mesh, step, block, 4096)
            part = tl.load(block + within)
            total = tl.dot(part, part, total)
        tl.store(cl.peer_ptr(mesh, tile, x, 4096) + within, total.to(tl.float16))


@triton.jit(noinline=True)
def wait_out_of_line(mesh):
    cl.wait(mesh, 0)


@triton.jit(noinline=True)
def signal_out_of_line(mesh):
    signal_unless_first(mesh, 1)


@triton.jit
def signal_unless_first(mesh, step):
    if step == 0:
        return
    cl.signal(mesh, 0)


@cl.jit
def store_by_descriptor(mesh, x):
    descriptor = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [64, 64])
    descriptor.store([0, 0], tl.zeros((64, 64), tl.float16))
    cl.barrier(mesh)
    descriptor.store([0, 0], descriptor.load([0, 0]) + 1)


@cl.jit
def misuse(mesh, x, words, flags, HOW: tl.constexpr):
    if HOW == "tensor of peers":
        cl.signal(mesh, tl.arange(0, 2))
    elif HOW == "tensor of pointers":
        cl.peer_ptr(mesh, 0, x + tl.arange(0, 4), 4)
    elif HOW == "no mesh":
        cl.wait(0, mesh)
    elif HOW == "types":
        cl.put(mesh, 0, x, words, 1)
    elif HOW == "no pointer":
        cl.put(mesh, 0, 0, x, 1)
    elif HOW == "float count":
        cl.put(mesh, 0, x, x, 0.5)
    elif HOW == "narrow word":
        cl.put_value(mesh, 0, x, 1)
    elif HOW == "no counter":
        cl.add(mesh, 0, words)
    elif HOW == "comparison":
        cl.wait_until(mesh, 0, words, "=", 1)
    elif HOW == "uncovered put":
        cl.put(mesh, 0, x, x, 1)
        cl.add(mesh, 0, flags)
    elif HOW == "put before arrive":
        cl.put(mesh, 0, x, x, 1)
        cl.arrive(words, 2)
    elif HOW == "noinline wait":
        wait_out_of_line(mesh)
    elif HOW == "noinline signal":
        signal_out_of_line(mesh)
    elif HOW == "early return":
        for step in range(4):
            signal_unless_first(mesh, step)
    elif HOW == "specialised warps":
        cl.signal(mesh, 0)
        for index in tl.range(0, 4, warp_specialize=True):
            tl.store(words + index, 0)
    else:
        cl.signal(mesh, 0)


@cl.jit
def specialised_stores(mesh, x):
    remote = cl.peer_ptr(mesh, cl.rank(mesh), x, 4)
    for index in tl.range(0, 4, warp_specialize=True):
        tl.store(remote + index, 0)


@triton.jit
def plain(words):
    cl.arrive(words, 1)
