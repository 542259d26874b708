"""The commands that pip puts on PATH for the package's C programs."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ._native import ROOT


def execute(command: Sequence[str]) -> NoReturn:
    """Replaces this process, so that signals and the exit status are the command's own."""
    # Python ignores these two from its start, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        remedy = f". Try: python {command[0]}" if command[0].endswith(".py") else ""
        print(f"ccomm: cannot run {command[0]}: {error.strerror}{remedy}", file=sys.stderr)
        # A shell gives the same statuses.
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def info() -> NoReturn:
    execute([os.path.join(ROOT, "bin", "ccomm-info"), *sys.argv[1:]])


def bench() -> NoReturn:
    execute([os.path.join(ROOT, "bin", "ccomm-bench"), *sys.argv[1:]])
