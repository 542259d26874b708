"""Causal attention over a sequence that is divided among the ranks.

Each rank keeps its queries, and the keys and values go round a ring. While PyTorch attends to one
block of them, a mesh puts that block into the next rank's other buffer.

    torchrun --nproc-per-node 4 ring_attention.py
"""

import argparse

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import ccomm


def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """PyTorch's fused attention. The public call withholds the log of each row's denominator."""
    if q.is_cuda:
        out, log_sum = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, None, True, is_causal=is_causal
        )[:2]
    else:
        out, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, is_causal=is_causal
        )
    return out, log_sum[..., : q.shape[2], None]


class Ring:
    def __init__(self, comm: ccomm.Comm, shape: torch.Size) -> None:
        self.comm = comm
        self.kv = comm.empty((2, 2, *shape), torch.float32)
        # Channel 0 says that a block has arrived, and channel 1 that a buffer is free again.
        self.mesh = comm.mesh(kv=self.kv, channels=2)
        self.copies = torch.cuda.Stream() if self.kv.is_cuda else None

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rank, size, mesh = self.comm.rank, self.comm.size, self.mesh
        left, right = (rank - 1) % size, (rank + 1) % size
        self.kv[0, 0], self.kv[0, 1] = k, v
        for step in range(size):
            block, spare = self.kv[step % 2], self.kv[1 - step % 2]
            passes_on = step < size - 1
            if passes_on:
                mesh.signal(left, channel=1)
                if self.copies:
                    self.copies.wait_stream(torch.cuda.current_stream())
                mesh.wait(right, channel=1, stream=self.copies)
                mesh.put(spare, block, right, signal=True, stream=self.copies)

            # The block is that of rank - step. Those of later ranks are masked out entirely.
            if step == 0:
                out, log_sum = attend(q, block[0], block[1], is_causal=True)
            elif step <= rank:
                more, more_log_sum = attend(q, block[0], block[1], is_causal=False)
                out = torch.lerp(out, more, torch.sigmoid(more_log_sum - log_sum))
                log_sum = torch.logaddexp(log_sum, more_log_sum)

            if passes_on:
                if self.copies:
                    torch.cuda.current_stream().wait_stream(self.copies)
                mesh.wait(left)
        return out


def run(comm: ccomm.Comm, tokens: int) -> float:
    """Gives the largest difference from one process's attention over the whole sequence."""
    mine = slice(comm.rank * tokens, (comm.rank + 1) * tokens)
    ring = Ring(comm, torch.Size((1, 4, tokens, 64)))
    generator = torch.Generator().manual_seed(0)
    worst = 0.0
    for _layer in range(3):
        whole = torch.randn(3, 1, 4, comm.size * tokens, 64, generator=generator).to(comm.device)
        expected = scaled_dot_product_attention(*whole, is_causal=True)[:, :, mine]
        out = ring.attention(*whole[..., mine, :])
        comm.synchronize()
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
        worst = max(worst, (out - expected).abs().max().item())
    comm.barrier()
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description="Causal ring attention over a ccomm mesh.")
    parser.add_argument("--tokens", type=int, default=256, help="the tokens of each rank")
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    options = parser.parse_args()
    with ccomm.Comm(device=options.device) as comm:
        if comm.device != "cpu":
            torch.cuda.set_device(comm.device)
        worst = run(comm, options.tokens)
        print(f"rank {comm.rank} of {comm.size} is within {worst:.1e} of one process's attention")


if __name__ == "__main__":
    main()
