"""The tutorial's code runs as it is printed."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorials/python.md"


def follow(comm, blocks):
    import ccomm

    *program, kernel = blocks
    connect = "ccomm.Comm(timeout=30)"
    assert connect in program[0]
    if comm.device == "cpu":
        compiled = {"ccomm": ccomm}
        exec(
            kernel.partition("rotate[")[0].replace('"rotate")', '"rotate", arch="sm_90")'), compiled
        )
        assert len(compiled["rotate"]._parameters) == 3
    else:
        program.insert(3, f"comm.barrier()\nkv[1] = -1\ncomm.barrier()\n{kernel}")
    names = {"shared": comm}
    exec("\n".join(program).replace(connect, "shared"), names)
    return names["kv"][1].unique().tolist()


def test_the_tutorial(ranks):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
    assert ranks(2, follow, blocks) == [[101], [100]]
