import torch
import triton.language as tl

import ccomm
import ccomm.triton as cl


@cl.jit
def pass_on(mesh: ccomm.Mesh, inbox: tl.tensor, outbox: tl.tensor) -> None:
    rank, size = cl.rank(mesh), cl.size(mesh)
    tl.store(outbox + tl.arange(0, 4), 100 * rank + tl.arange(0, 4))
    cl.put_signal(mesh, (rank + 1) % size, inbox, outbox, 4)  # Into the next rank's inbox.
    cl.wait(mesh, (rank + size - 1) % size)  # For the previous rank's signal.


with ccomm.Comm() as comm:
    mesh = comm.mesh(inbox=comm.empty(4, torch.int32), outbox=comm.empty(4, torch.int32))
    pass_on[(1,)](mesh, mesh.inbox, mesh.outbox)
    comm.synchronize()
    print(f"rank {comm.rank} got {mesh.inbox.tolist()}")
