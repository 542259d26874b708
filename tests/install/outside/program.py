"""program.py VERSION uses the installed package, in an environment that has only what it needs."""

import importlib.metadata
import sys

import ccomm

installed = {each.name for each in importlib.metadata.distributions()}
assert installed == {"ccomm", "cffi", "pycparser"}, installed
assert ccomm.__file__.startswith(sys.prefix)
assert ccomm.__version__ == importlib.metadata.version("ccomm") == sys.argv[1]

with ccomm.Comm(device="cpu") as comm:
    comm.barrier()
    assert (comm.rank, comm.size) == (0, 1)
