"""The examples that use PyTorch. Each compares its result with one process's, and raises."""

import contextlib
import io
import pathlib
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
