"""What scripts/docs runs: python3 -m manual ROOT update|check."""

import argparse
import sys
from pathlib import Path

from . import checks, reference


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/docs")
    parser.add_argument("root", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "action",
        choices=["update", "check"],
        help="update writes docs/api first; both then check the docs",
    )
    arguments = parser.parse_args()
    if arguments.action == "update":
        reference.write(arguments.root)
    problems = checks.run_all(arguments.root)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


sys.exit(main())
