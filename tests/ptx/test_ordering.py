"""test_ordering.py NVCC checks the device API's PTX, and that the check notices weaker code."""

import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import ordering

ROOT = Path(__file__).resolve().parents[2]
NVCC = sys.argv.pop(1)

# Each is a header, an edit of it, and a kernel that no other edit here affects. So one compilation
# serves them all.
EDITS = [
    ("mem.h", r"ccomm_impl_fence\(\)", "__threadfence()", "mem_signal"),
    ("mem.h", r"store_release(?=\(channel.outbox)", "store_relaxed", "mem_put_signal"),
    ("mem.h", r"(impl_mem_put_value\(team, [^;]*)true", r"\1false", "mem_put_value"),
    ("atomic.h", r"fetch_add_acq_rel\(word, 1\)", "fetch_inc_release(word)", "arrive"),
    ("port.h", r"(impl_port_signal\(team, channel, )true", r"\1false", "port_signal"),
    ("port.h", r"(->completed,[^;]*)true", r"\1false", "port_flush"),
    ("batch.h", r"ccomm_impl_fence\(\);", "", "port_batch"),
    ("wait.h", r"(?<=  seen = ccomm_impl_load_)acquire", "relaxed", "poll_once"),
    ("wait.h", r"load_acquire(?=\(\(const uint64_t)", "load_relaxed", "wait_until"),
    ("wait.h", r"ccomm_team_sync\(team\);", "", "blocks_sync"),
    ("packets.h", r"(request.keys, )true", r"\1false", "packets_send"),
    ("cursor.h", r"(round.packets.channel, )true", r"\1false", "packet_cursor_send"),
    ("pipe.h", r"load_acquire", "load_relaxed", "pipe_send"),
    ("pipe.h", r"(fifo_reserve\(channel, )true", r"\1false", "pipe_receive"),
    ("bulk.h", r"(await_stores\(\);\s*)ccomm_impl_async_fence\(\);", r"\1", "bulk_flush"),
]
# The same fence by another name.
HARMLESS_EDIT = ("fifo.h", r"ccomm_impl_fence\(\)", "__threadfence_system()", "port_put")


def compile_ptx(edits):
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(ROOT / "include", work, dirs_exist_ok=True)
        for name, pattern, replacement, _ in edits:
            header = Path(work, "ccomm/device/impl", name)
            text, count = re.subn(pattern, replacement, header.read_text())
            assert count > 0, f"{name} no longer has {pattern}: bring this edit up to date"
            header.write_text(text)
        flags = ["-std=c++17", "-arch=sm_90", "-ptx", f"-I{work}", f"-I{ROOT / 'src'}"]
        source, output = Path(__file__).with_name("ordering.cu"), Path(work, "ordering.ptx")
        subprocess.run([NVCC, *flags, source, "-o", output], check=True)
        return output.read_text()


class Ordering(unittest.TestCase):
    maxDiff = None

    @classmethod
    def setUpClass(cls):
        cls.ptx = compile_ptx([])
        cls.kernels = ordering.read_kernels(cls.ptx)
        cls.rules = ordering.read_rules(cls.kernels)

    def escapes(self, pattern, weaken, exempt=()):
        """Weakens one matching instruction at a time, and gives those that break no rule."""
        tried, missed = 0, set()
        for name, kernel in self.kernels.items():
            for at in ordering.select(kernel, pattern) if name not in exempt else []:
                steps = {**kernel.steps, at: [weaken(step) for step in kernel.steps[at]]}
                tried += 1
                mutant = ordering.Kernel(steps, kernel.successors)
                if not any(ordering.breaches(mutant, self.rules[name])):
                    missed.add(f"{name}: {kernel.steps[at][0]}")
        self.assertGreater(tried, 0)
        return sorted(missed)

    def test_every_call_keeps_its_order(self):
        broken = ordering.check(self.kernels)
        self.assertFalse(bool(broken), ordering.describe(broken))

    def test_notices_every_sys_turned_into_gpu(self):
        broken = ordering.check(ordering.read_kernels(self.ptx.replace(".sys", ".gpu")))
        affected = {name for name, each in self.kernels.items() if ordering.select(each, "*.sys*")}
        self.assertEqual(set(broken), affected)

    def test_notices_any_one_sys_turned_into_gpu(self):
        missed = self.escapes("*.sys*", lambda step: step.replace(".sys", ".gpu"))
        # Only this GPU's blocks meet at that counter, so the narrower scope would do.
        exempt = {f"blocks_{call}: ld.acquire.sys@head" for call in ("sync", "agree")}
        self.assertEqual(set(missed) - exempt, set())

    def test_notices_any_one_release_dropped(self):
        missed = self.escapes("*.release.*", lambda step: step.replace("release", "relaxed"))
        self.assertEqual(missed, [])

    def test_notices_any_one_acquire_dropped(self):
        # These have both kinds of load on one word, and the rules ask only for some acquire.
        exempt = ["wait_relaxed", "packets_send", "packets_write", "host_step"]
        exempt += ["packet_cursor_send", "coll_barrier", "coll_await_dense"]
        missed = self.escapes("*.acquire.*", lambda op: op.replace("acquire", "relaxed"), exempt)
        self.assertEqual(missed, [])

    def test_notices_any_one_fence_dropped(self):
        # A host's step has the fences of several calls, which have their own kernels.
        self.assertEqual(self.escapes("fence.sys", lambda step: "nothing", ["host_step"]), [])

    def test_notices_weakened_headers(self):
        broken = ordering.check(ordering.read_kernels(compile_ptx([*EDITS, HARMLESS_EDIT])))
        for *edit, kernel in EDITS:
            with self.subTest(edit=edit):
                self.assertIn(kernel, list(broken))
        self.assertNotIn(HARMLESS_EDIT[-1], broken)


if __name__ == "__main__":
    unittest.main(verbosity=2)
