"""Starts a program that was built for NCCL, and its children, on ccomm's NCCL layer."""

import argparse
import os
import re
import sys
from typing import NoReturn

from ._native import ROOT
from ._programs import execute

_LAYER = os.path.join(ROOT, "lib", "ccomm-nccl", "libnccl.so.2")


def _preloads(earlier: str) -> str:
    """Adds the layer to a value of LD_PRELOAD."""
    names = [name for name in re.split("[ :]", earlier) if name not in ("", _LAYER)]
    # The first library that defines a function serves it. So a sanitizer or a profiler stays ahead
    # of the layer, and another NCCL does not.
    others = (at for at, name in enumerate(names) if re.search(r"(^|/)libnccl\.so", name))
    names.insert(next(others, len(names)), _LAYER)
    return ":".join(names)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="python -m ccomm.run",
        usage="%(prog)s COMMAND [ARGUMENT...]",
        description=__doc__,
        epilog="For example: %(prog)s torchrun --nproc-per-node 8 train.py",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command = parser.parse_args().command
    if command[:1] == ["--"]:
        del command[0]
    if not command or not command[0]:
        parser.error("give the command to run")

    # In both cases the loader would only warn, and the program would run on the real NCCL.
    if not os.access(_LAYER, os.R_OK):
        sys.exit(f"ccomm: cannot read {_LAYER}: install the package again")
    if re.search("[ :$]", _LAYER):
        sys.exit(
            f"ccomm: LD_PRELOAD cannot name {_LAYER}, because the path has a space, a colon or a "
            "dollar sign. Install the package in another folder, or make a link to that file in "
            "one, and set LD_PRELOAD to the link."
        )
    os.environ["LD_PRELOAD"] = _preloads(os.environ.get("LD_PRELOAD", ""))
    execute(command)


if __name__ == "__main__":
    main()
