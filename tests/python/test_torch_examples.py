"""The examples that use PyTorch, which compare their results with one process's themselves."""

import contextlib
import io
import pathlib
import re
import runpy
import sys
import unittest.mock

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples" / "python"


def example(comm, name, *arguments):
    return runpy.run_path(str(EXAMPLES / name))["run"](comm, *arguments)


def test_ring_attention_matches_attention_over_the_whole_sequence(ranks):
    assert max(ranks(3, example, "ring_attention.py", 40)) < 1e-4


def test_tensor_parallel_distilgpt2_gives_one_processs_tokens(ranks):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded, so only random weights are tested: {error}")
    texts = ranks(2, example, "tensor_parallel.py", "The capital of France is", 8, False)
    assert texts[0] == texts[1] and len(texts[0].split()) > 9


def test_tensor_parallel_random_weights_give_one_processs_tokens(ranks):
    pytest.importorskip("transformers")
    texts = ranks(2, example, "tensor_parallel.py", "Any text", 8, True)
    assert texts[0] == texts[1] and len(set(texts[0].strip("[]").split(", "))) > 2


def as_a_program(comm, name, *arguments):
    command = [name, "--device", comm.device, *arguments]
    with unittest.mock.patch.object(sys, "argv", command):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def test_the_examples_run_alone_from_their_command_lines(ranks):
    pytest.importorskip("transformers")
    assert "rank 0 of 1 is within" in ranks(1, as_a_program, "ring_attention.py", "--tokens=8")[0]
    output = ranks(1, as_a_program, "tensor_parallel.py", "--random-weights", "--tokens=2")[0]
    assert "tokens, with random weights" in output


def test_the_benchmark_of_overhead_gives_every_figure(launch, device):
    script = EXAMPLES.parents[1] / "tools" / "bench" / "python" / "overhead.py"
    (output,) = launch(1, script, "--ranks=1", "--samples=1", "--device", device.partition(":")[0])
    figures = dict(re.findall(r"^(\S.*?) +([\d.]+) [mu]s", output, re.MULTILINE))
    assert len(figures) == (5 if device == "cpu" else 6), output
    assert all(float(figure) > 0 for figure in figures.values()), output
