"""What Triton's compiler makes of ccomm's calls. It needs no GPU."""

import ast
import os
import pathlib
import re
import runpy
import subprocess
from unittest import mock

import pytest

import ccomm
import ccomm.flat

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
kernels = pytest.importorskip("triton_kernels")

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def compiler(tmp_path_factory):
    """Gives Triton a driver that only names a target."""
    try:
        ccomm.flat.llvm_ir_path()
    except ccomm.Unsupported as error:
        pytest.skip(str(error))
    if not isinstance(kernels.ring, triton.JITFunction):
        pytest.skip("Triton was imported with TRITON_INTERPRET=1, and so cannot compile")
    cache = str(tmp_path_factory.mktemp("triton"))
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache),
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock()),
    ):
        yield


@pytest.fixture(scope="module")
def mesh():
    with ccomm.Comm(device="cpu", collectives=False) as comm:
        yield comm.mesh(
            x=comm.empty(8, torch.float16),
            words=comm.empty(8, torch.int64),
            flags=ccomm.Counters(),
            channels=2,
        )


def build(kernel, *arguments, arch=90, **options):
    driver = triton.runtime.driver.active
    driver.get_current_device.return_value = arch
    driver.get_current_target.return_value = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    return kernel.warmup(*arguments, grid=(1,), **options)


def machine_code(compiled, folder):
    path = folder / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def messages(error):
    return f"{error} {messages(error.__cause__)}" if error else ""


@pytest.fixture(scope="module")
def gemm(compiler):
    return runpy.run_path(str(ROOT / "examples" / "python" / "gemm_reduce_scatter.py"))


@pytest.mark.parametrize("by, arch", [("stores", 90), ("puts", 90), ("puts", 80), ("stores", 100)])
def test_the_fused_gemm_keeps_its_speed(mesh, gemm, by, arch, tmp_path):
    arguments = (mesh, *[mesh.x] * 4, mesh.flags, 4096, 4096, by)
    compiled = build(gemm["gemm_scatter"], *arguments, arch=arch, num_warps=gemm["WARPS"])
    code = machine_code(compiled, tmp_path)
    assert "STACK:0 " in code
    assert not re.search(r"\bcall\b|\.shared .*\[\d", compiled.asm["ptx"])
    # Each thread has 64 numbers of the tile, which are 8 vectors.
    assert code.count("STG.E.128") >= 8 and "STG.E.U16" not in code
    assert "tt.load" not in compiled.asm["ttgir"], "a load of the GEMM is not pipelined"
    if arch == 90:
        loops = [
            code[code.index(f"/*{int(jump[1], 16):04x}*/") : jump.start()]
            for jump in re.finditer(r"BRA (?:\S+, )?0x(\w+)", code)
        ]
        assert any("HGMMA" in loop and "LDGSTS" in loop and "STG." not in loop for loop in loops)
        # Were they serialised, each of them would be waited for.
        assert code.count("WARPGROUP.DEPBAR") <= 2 < code.count("HGMMA")


def test_the_gemms_other_kernels_compile(mesh, gemm):
    reduce = build(gemm["reduce_tiles"], mesh, mesh.x, mesh.x, mesh.flags, 1, 4096, 512)
    assert "ld.acquire.sys" in reduce.asm["ptx"]
    assert "fence.acq_rel.sys" in build(gemm["meet"], mesh).asm["ptx"]


def test_the_first_kernels_put_follows_its_stores(mesh):
    path = ROOT / "examples" / "python" / "first_kernel.py"
    *definitions, _program = ast.parse(path.read_text()).body
    names = {"__name__": "first_kernel"}
    exec(compile(ast.Module(definitions, []), path, "exec"), names)
    x = torch.zeros(4, dtype=torch.int32)
    ptx = build(names["pass_on"], mesh, x, x).asm["ptx"]
    # The put must not read its source until every thread has stored its part.
    after_stores = ptx[ptx.index("st.global") :]
    assert after_stores.index("bar.sync") < after_stores.index("ld.global.v4.u32")


def test_every_other_call_compiles_without_a_stack(mesh, tmp_path):
    compiled = build(kernels.the_other_calls, mesh, mesh.x, mesh.words, mesh.flags)
    assert "STACK:0 " in machine_code(compiled, tmp_path)


def test_a_signals_look_up_leaves_its_loop(mesh):
    benchmark = runpy.run_path(str(ROOT / "tools" / "bench" / "python" / "triton_signal.py"))
    source = build(benchmark["ping_pong"], mesh, 100).asm["ttgir"]
    assert re.findall(r"ccomm_flat_outbox|scf\.for", source) == ["ccomm_flat_outbox", "scf.for"] * 2


@pytest.mark.parametrize("call", ["none", "wait", "add", "conditional put"])
def test_a_loop_that_waits_or_announces_is_not_pipelined(mesh, call):
    compiled = build(kernels.gather_and_multiply, mesh, mesh.flags, mesh.x, 8, call)
    assert ("async_copy" in compiled.asm["ttgir"]) == (call == "none")


@pytest.mark.parametrize(
    "flattens, call", [(False, "inner pointer"), (True, "inner pointer"), (True, "none")]
)
def test_a_loop_with_peer_pointers_is_still_pipelined(mesh, flattens, call):
    compiled = build(kernels.multiply_across_ranks, mesh, mesh.flags, mesh.x, 8, flattens, call)
    assert "async_copy" in compiled.asm["ttgir"]
    assert ("tt.flatten" in compiled.asm["ttir"]) == (call == "none")


def test_only_the_inner_loop_of_a_nest_that_announces_is_pipelined(mesh):
    compiled = build(kernels.multiply_across_ranks, mesh, mesh.flags, mesh.x, 8, True, "late add")
    steps = re.findall(r"scf\.for|flat_add|async_copy|tt\.store", compiled.asm["ttgir"])
    assert re.fullmatch(
        "scf.for flat_add (async_copy )+scf.for async_copy tt.store", " ".join(steps)
    )


def test_calls_are_ordered_with_tensor_descriptors(mesh):
    steps = [
        r"cp\.async\.bulk\.tensor\.2d\.global",
        r"cp\.async\.bulk\.wait_group 0; fence\.proxy\.async\.global",
        r"fence\.acq_rel\.sys",
        r"flat_end:\s*}",
        r"fence\.proxy\.async\.global",
        r"cp\.async\.bulk\.tensor\.2d\.shared",
    ]
    assert re.search(
        ".*?".join(steps), build(kernels.store_by_descriptor, mesh, mesh.x).asm["ptx"], re.S
    )


@pytest.mark.parametrize(
    "how, remedy",
    [
        ("tensor of peers", "peer of ccomm.triton.signal() is a tensor of shape [2]"),
        ("tensor of pointers", "the pointer to a block's first element"),
        ("no mesh", "must be a mesh from comm.mesh()"),
        ("types", "give both the same type"),
        ("no pointer", "target of ccomm.triton.put() must be a pointer"),
        ("float count", "count of ccomm.triton.put() must be an integer"),
        ("narrow word", "must point to int64 or uint64"),
        ("no counter", "like `flags + index`"),
        ("comparison", "one of the constants '=='"),
        ("uncovered put", "Make each put a put_add()"),
        ("put before arrive", "Give every put that `channel`"),
        ("noinline wait", "drop its noinline=True"),
        ("noinline signal", "drop its noinline=True"),
        ("early return", "return only at its end"),
        ("specialised warps", "drop that option"),
        ("clusters", "use num_ctas=1"),
    ],
)
def test_misuse_is_refused_with_a_remedy(mesh, how, remedy):
    with pytest.raises((TypeError, triton.CompilationError)) as caught:
        build(
            kernels.misuse,
            mesh,
            mesh.x,
            mesh.words,
            mesh.flags,
            how,
            num_ctas=1 + (how == "clusters"),
        )
    assert remedy in messages(caught.value)


def test_peer_pointers_serve_specialised_warps(mesh):
    assert "bar" not in re.sub(
        r"//.*|\.file.*", "", build(kernels.specialised_stores, mesh, mesh.x).asm["ptx"]
    )


def test_a_plain_triton_kernel_is_told_which_decorator_to_use(mesh):
    with pytest.raises(triton.CompilationError, match="decorated with ccomm.triton.jit"):
        build(kernels.plain, mesh.words)


def test_a_compiled_kernel_refuses_a_cpu_rank(mesh):
    with pytest.raises(ccomm.InvalidArgument, match="set TRITON_INTERPRET=1"):
        kernels.wait_for[(1,)](mesh, 0, mesh.x)


def test_a_gpu_before_sm_80_is_refused(mesh):
    with pytest.raises(ccomm.Unsupported, match="sm_80 or later"):
        build(kernels.wait_for, mesh, 0, mesh.x, arch=75)
