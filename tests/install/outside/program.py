"""program.py VERSION uses the installed package, in an environment that has only what it needs."""

import importlib.metadata
import sys

import ccomm

installed = {each.name for each in importlib.metadata.distributions()}
assert installed == {"ccomm", "cffi", "numpy", "pycparser"}, installed
assert ccomm.__file__.startswith(sys.prefix)
assert ccomm.__version__ == importlib.metadata.version("ccomm") == sys.argv[1]

with ccomm.Comm(device="cpu") as comm:
    x = comm.empty(2, "int32")
    assert comm.all_reduce(x + 7, out=x).tolist() == [7, 7]
    assert (comm.rank, comm.size) == (0, 1)
