"""A row-parallel GEMM that sends each tile to its owner as soon as the tile is done.

Each rank has a slice of K, and so a partial product. Rank r ends with the r-th rows of their sum.

    torchrun --nproc-per-node 2 gemm_reduce_scatter.py [--by stores|puts] [--size M N K]
"""

import argparse

import torch
import triton.language as tl

import ccomm
import ccomm.triton as cl

TILE_M, TILE_N, TILE_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
TILE = TILE_M * TILE_N
WARPS = 8


@cl.jit
def locate(tile: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Gives a tile's rows and columns. Tiles are numbered row by row."""
    row = tile // (N // TILE_N)
    column = tile - row * (N // TILE_N)
    return row * TILE_M + tl.arange(0, TILE_M), column * TILE_N + tl.arange(0, TILE_N)


@cl.jit
def multiply(
    a: tl.tensor, b: tl.tensor, tile: tl.tensor, N: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Gives one tile of a @ b."""
    rows, columns = locate(tile, N)
    a += rows[:, None] * K + tl.arange(0, TILE_K)[None, :]
    b += tl.arange(0, TILE_K)[:, None] * N + columns[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, K, TILE_K):
        total = tl.dot(tl.load(a + k), tl.load(b + k * N), total)
    return total.to(tl.float16)


@cl.jit
def within_tile() -> tl.tensor:
    return tl.arange(0, TILE_M)[:, None] * TILE_N + tl.arange(0, TILE_N)[None, :]


@cl.jit
def gemm_scatter(
    mesh: ccomm.Mesh,
    a: tl.tensor,
    b: tl.tensor,
    inbox: tl.tensor,
    outbox: tl.tensor,
    arrived: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BY: tl.constexpr,
) -> None:
    """`inbox` has a slot for each rank and each of the owner's tiles, and `arrived` counts them."""
    share = tl.num_programs(0) // cl.size(mesh)
    # Each rank starts with the next one's tiles, so that they do not all send to the same rank.
    owner = (cl.rank(mesh) + 1 + tl.program_id(0) // share) % cl.size(mesh)
    index = tl.program_id(0) % share
    product = multiply(a, b, owner * share + index, N, K)
    slot = inbox + (cl.rank(mesh) * share + index) * TILE
    if BY == "stores":
        tl.store(cl.peer_ptr(mesh, owner, slot, TILE) + within_tile(), product)
        cl.add(mesh, owner, arrived + index)
    else:
        staged = outbox + tl.program_id(0) * TILE
        tl.store(staged + within_tile(), product)
        cl.put_add(mesh, owner, slot, staged, TILE, arrived + index)


@cl.jit(do_not_specialize=["calls"])
def reduce_tiles(
    mesh: ccomm.Mesh,
    out: tl.tensor,
    inbox: tl.tensor,
    arrived: tl.tensor,
    calls: tl.int64,
    N: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        cl.wait_counter(mesh, arrived + tile, calls * cl.size(mesh))
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for rank in tl.static_range(cl.size(mesh)):
            total += tl.load(inbox + (rank * TILES + tile) * TILE + within_tile())
        rows, columns = locate(tile, N)
        tl.store(out + rows[:, None] * N + columns[None, :], total.to(tl.float16))


@cl.jit
def meet(mesh: ccomm.Mesh) -> None:
    cl.barrier(mesh)


class GemmReduceScatter:
    # Programs that wait hold their SMs, so few do: a port's copies may need the others.
    WAITING_PROGRAMS = 64

    def __init__(
        self, comm: ccomm.Comm, m: int, n: int, k: int, by: str, kind: str = "auto"
    ) -> None:
        if m % (TILE_M.value * comm.size) or n % TILE_N.value or k % TILE_K.value:
            raise ValueError(
                f"M must be a multiple of {TILE_M.value * comm.size}, N of {TILE_N.value}, "
                f"and K of {TILE_K.value}"
            )
        self.m, self.n, self.k, self.by, self.calls = m, n, k, by, 0
        self.tiles = m * n // TILE.value
        self.mesh = mesh = comm.mesh(
            inbox=comm.empty(m * n, torch.float16),
            outbox=comm.empty(m * n if by == "puts" else 1, torch.float16),
            arrived=ccomm.Counters(self.tiles // comm.size),
            kind=kind,
        )
        # Loading a kernel while another waits would stall the ports. An empty grid only loads.
        self._scatter(0, mesh.inbox, mesh.inbox)
        self._reduce(0, mesh.inbox)
        meet[(0,)](mesh)

    def _scatter(self, programs: int, a: torch.Tensor, b: torch.Tensor) -> None:
        mesh, n, k = self.mesh, self.n, self.k
        gemm_scatter[(programs,)](
            mesh, a, b, mesh.inbox, mesh.outbox, mesh.arrived, n, k, self.by, num_warps=WARPS
        )

    def _reduce(self, programs: int, out: torch.Tensor) -> None:
        mesh, share = self.mesh, self.tiles // self.mesh.size
        reduce_tiles[(min(share, programs),)](
            mesh, out, mesh.inbox, mesh.arrived, self.calls, self.n, share
        )

    def scatter(self, a: torch.Tensor, b: torch.Tensor) -> None:
        if a.shape != (self.m, self.k) or b.shape != (self.k, self.n):
            raise ValueError("a must be [M, K], and b [K, N]")
        # Any others would need a kernel that is not loaded.
        if any(
            x.dtype != torch.float16 or not x.is_contiguous() or x.data_ptr() % 16 for x in (a, b)
        ):
            raise ValueError("a and b must be contiguous float16, aligned to 16 bytes")
        self._scatter(self.tiles, a, b)
        self.calls += 1

    def reduce(self) -> torch.Tensor:
        out = self.mesh.inbox.new_empty((self.m // self.mesh.size, self.n))
        self._reduce(self.WAITING_PROGRAMS, out)
        # Once every rank has read its inbox, the next call may fill the inboxes and outboxes again.
        meet[(1,)](self.mesh)
        return out

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        self.scatter(a, b)
        return self.reduce()


def check(comm: ccomm.Comm, m: int, n: int, k: int, by: str, kind: str = "auto") -> float:
    """Gives the largest error of two calls, against PyTorch's product of the whole matrices."""
    layer = GemmReduceScatter(comm, m, n, k, by, kind)
    random, errors = torch.Generator().manual_seed(0), []
    for _ in range(2):
        a = torch.randn(comm.size, m, k, generator=random).to(comm.device, torch.float16)
        b = (torch.randn(comm.size, k, n, generator=random) / k**0.5).to(a)
        out = layer(a[comm.rank], b[comm.rank])
        comm.synchronize()
        expected = (a.float() @ b.float()).sum(0).chunk(comm.size)[comm.rank]
        torch.testing.assert_close(out.float(), expected, atol=0.01 * comm.size, rtol=0)
        errors.append(float((out - expected).abs().max()))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--by", choices=["stores", "puts"], help="by default, each that can be")
    parser.add_argument("--size", type=int, nargs=3, metavar=("M", "N", "K"))
    options = parser.parse_args()
    with ccomm.Comm(collectives=False) as comm:
        m, n, k = options.size or (256 * comm.size, 256, 128)
        with comm.mesh(probe=comm.empty(1, torch.int8)) as mesh:
            is_mapped = all(mesh.peer(rank).kind == "memory" for rank in range(comm.size))
        ways = ["stores", "puts"] if all(comm.exchange(is_mapped)) else ["puts"]
        for by in [options.by] if options.by else ways:
            error = check(comm, m, n, k, by)
            print(f"rank {comm.rank}, by {by}: the largest error is {error:.4f}")


if __name__ == "__main__":
    main()
