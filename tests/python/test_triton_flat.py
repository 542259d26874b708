"""Numba and CuTe DSL link the flat functions that Triton does. It needs no GPU."""

from importlib.metadata import version

import numpy
import pytest
from packaging.version import Version

import ccomm
import ccomm.flat


@pytest.fixture(autouse=True)
def gpu_code():
    try:
        ccomm.flat.ptx_path()
    except ccomm.Unsupported as error:
        pytest.skip(str(error))


def test_numba_links_them():
    pytest.importorskip("numba_cuda", "0.30", "the optional numba-cuda is not installed")
    if not hasattr(numpy, "row_stack") and Version(version("numba-cuda")) <= Version("0.30.4"):
        pytest.skip("this numba-cuda needs a NumPy before 2.5")
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda, int64

    signature = int64(int64, int64, int64)
    signal = cuda.declare_device("ccomm_flat_signal", signature, ccomm.flat.ptx_path(), abi="c")

    def kernel(mesh, peer):
        signal(mesh, peer, cuda.blockIdx.x)

    options = {"device": False, "abi": "numba", "output": "ptx", "cc": (9, 0)}
    (own, linked), _ = cuda.compile_all(kernel, (int64, int64), **options)
    objects = [ObjectCode.from_ptx(code.encode()) for code in (own, linked.data)]
    cubin = Linker(*objects, options=LinkerOptions(arch="sm_90")).link("cubin").code
    assert b"ccomm_flat_signal" in cubin


def test_cute_dsl_links_them(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    monkeypatch.chdir(tmp_path)
    cutlass = pytest.importorskip("cutlass", reason="the optional CuTe DSL is not installed")
    cute = pytest.importorskip("cutlass.cute")
    int64 = cutlass.Int64
    signal = cute.ffi(
        name="ccomm_flat_signal",
        params_types=[int64] * 3,
        return_type=int64,
        source=ccomm.flat.ptx_path(),
    )

    @cute.kernel
    def kernel(mesh: int64, peer: int64):
        signal(mesh, peer, int64(cute.arch.block_idx()[0]))

    @cute.jit
    def launch(mesh: int64, peer: int64):
        kernel(mesh, peer).launch(grid=[1, 1, 1], block=[32, 1, 1])

    compiled = cute.compile(launch, int64(0), int64(0), options="--keep-ptx --keep-cubin")
    assert "ccomm_flat_signal" in compiled.__ptx__
    assert compiled.__cubin__
