"""ccomm.compile(), and the handles that CuPy and torch's extensions take."""

import struct

import numpy
import pytest
import torch

import ccomm
from ccomm import _nvrtc

EXCHANGE = """
#include <ccomm/device.h>

__global__ void exchange(ccomm_peers_t mesh, ccomm_counters_t done, float *data, int count)
{
    ccomm_team_t block = ccomm_team_block();
    uint32_t peer = 1 - mesh.rank;
    ccomm_counter_t counter = ccomm_peer_counter(done, peer, 0);
    ccomm_put_add(block, counter, ccomm_peer_mirror(mesh, peer, data + count),
                  ccomm_own_ref(mesh, data), count * sizeof *data, 1);
    ccomm_flush(block, counter.channel);
    ccomm_counter_wait(block, done, 0, peer, 1, 0);
}
"""

EVERY_KIND = """
#include <cuda_bf16.h>
struct pair { int a, b; };
struct unknown;
enum side { LEFT, RIGHT };
namespace app {
template <class T>
__global__ void every(const T *__restrict__ a, __nv_bfloat16 *b, unsigned long long *c, void *d,
                      const unknown *e, bool f, short g, size_t h, float i, double j, pair k,
                      side l)
{}
}
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("it launches a CUDA kernel: give --device cuda")


@pytest.fixture
def compiles(monkeypatch):
    names, real = [], _nvrtc._run_nvrtc
    monkeypatch.setattr(_nvrtc, "_run_nvrtc", lambda *given: names.append(given[1]) or real(*given))
    return names


def build(source, name="k", **options):
    return ccomm.compile(source, name, **{"arch": "sm_90", "device": "cpu", **options})


def test_arguments_are_checked_against_the_kernels_parameters():
    kernel = build(EVERY_KIND, "app::every<float>")
    a, b, c = torch.zeros(1), torch.zeros(1, dtype=torch.bfloat16), numpy.zeros(1, "int64")
    good = [a, b, c, b, None, True, -3, 2**40, 1, 0.1, struct.pack("ii", 4, 5), 1]
    addresses = [a.data_ptr(), b.data_ptr(), c.ctypes.data, b.data_ptr(), 0]
    expected = struct.pack("<5Q?hQfdiii", *addresses, True, -3, 2**40, 1, 0.1, 4, 5, 1)
    assert b"".join(kernel._pack(good)[0]) == expected
    for index, bad, error, message in [
        (0, b, TypeError, "argument 1 of .* tensor of float32, not of bfloat16"),
        (1, b.half(), TypeError, "tensor of bfloat16, not of float16"),
        (2, c.astype("int32"), TypeError, "tensor of uint64"),
        (3, 1234, TypeError, "is a int: pass a tensor"),
        (3, torch.zeros(2, 2).T, ValueError, "not contiguous"),
        (6, 2**15, ValueError, "from -32768 to 32767"),
        (7, -1, ValueError, "from 0 to"),
        (7, 1.5, TypeError, "must be an integer"),
        (8, "1", TypeError, "must be a number"),
        (10, b"1234", TypeError, "struct of 8 bytes"),
    ]:
        with pytest.raises(error, match=message):
            kernel._pack([*good[:index], bad, *good[index + 1 :]])
    with pytest.raises(TypeError, match="takes 12 arguments, not 1"):
        kernel._pack([a])
    with pytest.raises(ccomm.Unsupported, match="without a GPU"):
        kernel[1, 32](*good)


def test_a_mesh_passes_as_its_handle(compiles):
    kernel = build(EXCHANGE, "exchange")
    assert build(EXCHANGE, "exchange").cubin == kernel.cubin and compiles == ["exchange"]
    with ccomm.Comm(device="cpu", collectives=False) as comm:
        data = comm.empty(8, torch.float)
        mesh = comm.mesh(data=data, done=ccomm.Counters())
        packed, _ = kernel._pack([mesh, mesh.done, data, 4])
        assert packed[:2] == [mesh.handle("data"), mesh.handle("done")]
        with pytest.raises(TypeError, match="must be a ccomm_counters_t .* not a ccomm_peers_t"):
            kernel._pack([mesh, mesh, data, 4])
        handle = mesh.handle()
        mesh.close()
        with pytest.raises(ccomm.InvalidArgument, match="mesh is closed"):
            kernel._pack([handle, handle, data, 4])


def test_the_cache_follows_sources_options_and_headers(tmp_path, cache, compiles):
    folder = tmp_path / "my kernels"
    folder.mkdir()
    header, path = tmp_path / "inner.h", folder / "k.cu"
    (folder / "value.h").write_text('#include "../inner.h"\n')
    header.write_text("#define VALUE 1\n")
    code = '#include "value.h"\r\nextern "C" __global__ void k(int *p) { *p = VALUE; } // é'
    path.write_text(code, encoding="utf-8-sig")
    first = build(path).cubin
    (folder / "train.log").write_text("step 1")
    assert build(path).cubin == first and len(compiles) == 1

    [entry] = cache.glob("ccomm/*/*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert build(path).cubin == first and len(compiles) == 2

    header.write_text("#define VALUE 22\n")
    second = build(path).cubin
    assert second != first
    assert build(path, arch="sm_80").cubin != second
    assert build(path, options=["-lineinfo"]).cubin != second

    for index, include in enumerate([f'#include "{header}"', f'#define H "{header}"\n#include H']):
        source = code.replace('#include "value.h"', include)
        before = build(source).cubin
        header.write_text(f"#define VALUE 33{index}\n")
        assert build(source).cubin != before


def test_a_cache_that_cannot_be_written_does_no_harm(cache):
    cache.write_text("a file")
    assert build("__global__ void k() {}").cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("\n__global__ void k() { oops; }", {}, ccomm.CompileError, r"kernel.cu\(2\).*oops"),
        ("__global__ void other() {}", {}, ccomm.CompileError, "no single __global__ function"),
        ("__global__ void k() {}", {"options": ["-Ihere"]}, ValueError, "include_dirs"),
        ("__global__ void k() {}", {"options": "-G"}, TypeError, "lists"),
        ("__global__ void k() {}", {"options": ["-oops"]}, ccomm.CompileError, "-oops"),
        ("__global__ void k() {}", {"arch": "compute_90"}, ValueError, "like 'sm_90'"),
        ("__global__ void k() {}", {"arch": None}, ccomm.Unsupported, "needs a GPU"),
        ("k.cu", {}, ValueError, "pathlib.Path"),
    ],
)
def test_mistakes_are_named(source, options, error, message):
    with pytest.raises(error, match=message):
        build(source, **options)


def launch_compiled(mesh):
    ccomm.compile(EXCHANGE, "exchange")[1, 128](mesh, mesh.done, mesh.data, 256)


def launch_with_cupy(mesh):
    import cupy

    source = EXCHANGE.replace("__global__", 'extern "C" __global__')
    kernel = cupy.RawKernel(source, "exchange", ("-std=c++17", f"-I{ccomm.include_dir()}"))
    handles = mesh.handle("data").numpy(), mesh.handle("done").numpy()
    kernel((1,), (128,), (*handles, cupy.from_dlpack(mesh.data), numpy.int32(256)))


def launch_with_an_extension(mesh):
    from torch.utils.cpp_extension import load_inline

    declaration = "void run(std::string mesh, std::string done, int64_t data)"
    body = """{
        exchange<<<1, 128>>>(*(const ccomm_peers_t *)mesh.data(),
                             *(const ccomm_counters_t *)done.data(), (float *)data, 256);
    }"""
    extension = load_inline(
        "exchange",
        f"#include <torch/python.h>\n{declaration};",
        f"#include <string>\n{EXCHANGE}\n{declaration}{body}",
        functions="run",
        extra_include_paths=[ccomm.include_dir()],
        with_pytorch_error_handling=False,
        no_implicit_headers=True,
    )
    mesh.comm.barrier()
    extension.run(mesh.handle("data"), mesh.handle("done"), mesh.data.data_ptr())


def exchange(comm, kind, launcher):
    data = comm.empty((2, 256), torch.float)
    data[0] = comm.rank + 1
    launcher(comm.mesh(data=data, done=ccomm.Counters(), kind=kind))
    comm.synchronize()
    assert (data[1] == 2 - comm.rank).all()
    comm.barrier()


@pytest.mark.parametrize(
    ("kind", "launcher"),
    [
        ("memory", launch_compiled),
        ("port", launch_compiled),
        ("memory", launch_with_cupy),
        ("memory", launch_with_an_extension),
    ],
)
def test_kernels_exchange_data(gpu, ranks, kind, launcher):
    if launcher is launch_with_cupy:
        pytest.importorskip("cupy")
    ranks(2, exchange, kind, launcher)
