"""What run.sh tells each rank, and a way to pass a value from rank 0 to the other."""

import pickle
import sys
import time
from pathlib import Path

RANK, SIZE = int(sys.argv[1]), 2
FOLDER = Path(sys.argv[2])


def from_rank_0(make):
    path = FOLDER / "value"
    if RANK == 0:
        path.with_suffix(".new").write_bytes(pickle.dumps(make()))
        path.with_suffix(".new").rename(path)
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, "rank 0 has written nothing"
        time.sleep(0.01)
    return pickle.loads(path.read_bytes())
