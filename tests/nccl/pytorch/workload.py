"""A small transformer and its data. Without a GPU, the programs check themselves over Gloo."""

import os

import torch
from torch import nn

ON_GPU = torch.cuda.is_available()
BACKEND = "nccl" if ON_GPU else "gloo"
VOCABULARY, WIDTH, LENGTH = 64, 128, 16
BATCH = 12  # Any number of ranks up to 4 divides it.


def choose_device(rank):
    if not ON_GPU:
        return torch.device("cpu")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def launched_device():
    return choose_device(int(os.environ["LOCAL_RANK"]))


def new_model(device):
    torch.manual_seed(1)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        for _ in range(2)
    ]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
    return model.to(device)


def new_optimizer(model):
    # Unlike Adam, it shows a gradient that is wrongly scaled.
    return torch.optim.SGD(model.parameters(), lr=0.2)


def backward(model, step, device, rank=0, size=1):
    """Leaves the gradients of one rank's share of a step, and gives its loss."""
    generator = torch.Generator().manual_seed(step)
    batch = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)
    tokens = batch.chunk(size)[rank].to(device)
    model.zero_grad()
    targets = (tokens + 1) % VOCABULARY
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    return loss.detach()


def single_process_losses(steps, device):
    model = new_model(device)
    optimizer = new_optimizer(model)
    losses = []
    for step in range(steps):
        losses.append(backward(model, step, device).item())
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0], f"the model does not learn: {losses}"
    return losses


def check_losses(name, losses, wanted):
    worst = max(abs(got / want - 1) for got, want in zip(losses, wanted, strict=True))
    assert worst < 1e-4, f"{name}: {losses} differ from {wanted}"
    print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, off by {worst:.1e}")
