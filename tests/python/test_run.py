"""`python -m ccomm.run`, which starts a program on the NCCL layer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ccomm

PACKAGE = Path(ccomm.__file__).parent
LAYER = str(PACKAGE / "lib/ccomm-nccl/libnccl.so.2")

# It knows nothing of ccomm, and finds NCCL by its soname, as CuPy and vLLM do.
NCCL_PROGRAM = """
import ctypes, subprocess, sys

class Id(ctypes.Structure):
    _fields_ = [("data", ctypes.c_ubyte * 128)]

nccl, unique, comm = ctypes.CDLL("libnccl.so.2"), Id(), ctypes.c_void_p()
rank = len(sys.argv) - 1
if rank == 0:
    assert nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
    child = subprocess.Popen([sys.executable, __file__, bytes(unique).hex()])
else:
    unique = Id.from_buffer_copy(bytes.fromhex(sys.argv[1]))
assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, unique, rank) == 0
value, int32, add = (ctypes.c_int32 * 1)(20 + 2 * rank), 2, 0
assert nccl.ncclAllReduce(value, value, ctypes.c_size_t(1), int32, add, comm, None) == 0
assert nccl.ncclCommDestroy(comm) == 0
assert rank == 1 or child.wait() == 0
print(rank, value[0])
"""


def run(*command, **variables):
    return subprocess.run(
        [sys.executable, "-m", "ccomm.run", *command],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": "", **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_serves_a_program_and_its_children(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(NCCL_PROGRAM)
    done = run(sys.executable, program, NCCL_DEBUG="VERSION", CCOMM_SETUP_TIMEOUT="60s")
    assert done.stdout.splitlines() == ["1 42", "0 42"], done.stderr
    assert (done.returncode, done.stderr.count("served by ccomm")) == (0, 2)


@pytest.mark.parametrize(
    "earlier, wanted",
    [
        ("", [LAYER]),
        ("libm.so.6 libc.so.6", ["libm.so.6", "libc.so.6", LAYER]),
        ("libm.so.6:/absent/libnccl.so.2", ["libm.so.6", LAYER, "/absent/libnccl.so.2"]),
        (LAYER, [LAYER]),
    ],
)
def test_keeps_earlier_preloads_but_precedes_another_nccl(earlier, wanted):
    assert run("printenv", "LD_PRELOAD", LD_PRELOAD=earlier).stdout == ":".join(wanted) + "\n"


def test_passes_arguments_as_they_are():
    arguments = ["--help", "", "two words", "--", "$HOME", "é"]
    for start in ([], ["--"]):
        assert run(*start, "printf", "%s\n", *arguments).stdout.splitlines() == arguments


def test_ends_as_the_command_does():
    assert run("sh", "-c", "exit 7").returncode == 7
    # A shell cannot undo a signal's being ignored, as Python ignores SIGPIPE.
    for number in (signal.SIGTERM, signal.SIGPIPE):
        assert run("sh", "-c", f"kill -{int(number)} $$").returncode == -number


def test_is_the_commands_own_process():
    command = [sys.executable, "-m", "ccomm.run", "sh", "-c", "echo $$"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert int(process.communicate(timeout=120)[0]) == process.pid


@pytest.mark.parametrize(
    "command, status, mention",
    [
        ([], 2, "give the command"),
        (["no-such-command"], 127, "cannot run no-such-command"),
        (["train.py"], 127, "Try: python train.py"),
        ([__file__], 126, "Permission denied"),
    ],
)
def test_names_a_command_that_cannot_run(command, status, mention):
    done = run(*command)
    assert done.returncode == status
    assert mention in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["two words", "a:b"])
def test_refuses_a_folder_that_the_loader_cannot_be_given(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "ccomm").symlink_to(PACKAGE)
    monkeypatch.chdir(tmp_path / name)
    done = run("echo", "it ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert "LD_PRELOAD cannot name" in done.stderr


def test_importing_does_not_load_the_layer():
    script = "import ccomm, ccomm.run; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert "libccomm_collectives" in mapped
    assert "libnccl" not in mapped and "libccomm_nccl" not in mapped
