"""Tensor-parallel generation with GPT-2, which gives the tokens that one process does.

Each rank keeps some of every layer's attention heads and hidden units, and so a part of the KV
cache. A layer then needs two all-reduces.

    torchrun --nproc-per-node 2 tensor_parallel.py "The capital of France is"
"""

import argparse

import torch
import transformers
from torch import Tensor, nn

import ccomm

MODEL = "distilbert/distilgpt2"


def keep_columns(comm: ccomm.Comm, layer: nn.Module, groups: int = 1) -> None:
    """Keeps this rank's share of a layer's outputs, from each of `groups` equal runs."""
    for name in ("weight", "bias"):
        shares = getattr(layer, name).unflatten(-1, (groups, comm.size, -1))
        setattr(layer, name, nn.Parameter(shares[..., comm.rank, :].flatten(-2).clone()))
    layer.nf //= comm.size


class RowParallel(nn.Module):
    """Takes this rank's share of a layer's inputs, and gives every rank the whole output."""

    def __init__(self, comm: ccomm.Comm, layer: nn.Module) -> None:
        super().__init__()
        self.comm = comm
        self.weight = nn.Parameter(layer.weight.chunk(comm.size)[comm.rank].clone())
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.comm.all_reduce(x @ self.weight) + self.bias


def parallelize(comm: ccomm.Comm, model: transformers.GPT2LMHeadModel) -> None:
    if model.config.n_head % comm.size:
        raise SystemExit(f"the number of ranks must divide the {model.config.n_head} heads")
    for block in model.transformer.h:
        keep_columns(comm, block.attn.c_attn, groups=3)  # Queries, keys and values.
        block.attn.split_size //= comm.size
        block.attn.num_heads //= comm.size
        block.attn.c_proj = RowParallel(comm, block.attn.c_proj)
        keep_columns(comm, block.mlp.c_fc)
        block.mlp.c_proj = RowParallel(comm, block.mlp.c_proj)


@torch.no_grad()
def run(comm: ccomm.Comm, prompt: str, tokens: int, random_weights: bool) -> str:
    """Gives the generated text, having compared its tokens with one process's."""
    if random_weights:
        torch.manual_seed(0)
        # With the usual small weights, a random model only repeats its last token.
        config = transformers.GPT2Config(
            vocab_size=256, n_embd=192, n_layer=2, initializer_range=0.2
        )
        config.bos_token_id = config.eos_token_id = None
        model, ids = transformers.GPT2LMHeadModel(config).eval(), list(prompt.encode())
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model, ids = transformers.GPT2LMHeadModel.from_pretrained(MODEL), tokenizer.encode(prompt)
    model.to(comm.device)
    inputs = torch.tensor([ids], device=comm.device)

    def generate() -> list[int]:
        mask = torch.ones_like(inputs)
        output = model.generate(
            inputs, attention_mask=mask, max_new_tokens=tokens, do_sample=False, pad_token_id=0
        )
        return list(output[0, len(ids) :].tolist())

    expected = generate()
    parallelize(comm, model)
    comm.barrier()  # Ranks take different times to load, which a kernel would have to wait out.
    generated = generate()
    comm.synchronize()
    if generated != expected:
        raise RuntimeError(f"the ranks gave the tokens {generated}, and one process {expected}")
    return str(generated) if random_weights else prompt + str(tokenizer.decode(generated))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Tensor-parallel generation with {MODEL}.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    parser.add_argument(
        "--random-weights", action="store_true", help="use a small seeded model, with no download"
    )
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1:
        parser.error("give a prompt, and at least one token to generate")
    with ccomm.Comm(device=options.device) as comm:
        text = run(comm, options.prompt, options.tokens, options.random_weights)
        if comm.rank == 0:
            weights = "random weights" if options.random_weights else MODEL
            print(f"{text}\n{comm.size} ranks gave one process's tokens, with {weights}")


if __name__ == "__main__":
    main()
