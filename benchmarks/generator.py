"""distilgpt2's whole generation loop as one ONNX file, and the time that exports take.

Exports are timed beside the last release, which is read from the repository's history. The weights
are downloaded from the Hugging Face hub.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import keras
import numpy as np
from keras import ops

import kerasutils as ku
from benchmarks.gpt2 import Generator, from_hugging_face
from benchmarks.timing import BACKEND, Row, race

LAST_RELEASE = "80066ce"
NAME, NEW_TOKENS = "distilbert/distilgpt2", 32
PROMPTS = [  # Of six tokens each.
    "The quick brown fox jumps over",
    "In the middle of the night",
    "My favorite thing about winter is",
    "The results of the study show",
    "Once upon a time there was",
    "She opened the door and saw",
    "The best way to learn is",
    "On the first day of school",
]


def pretrained():
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPTS)["input_ids"]
    return transformers.AutoModelForCausalLM.from_pretrained(NAME), np.int32(tokens)


def generate(source, prompts):
    """Give the greedy tokens of `transformers`, with every row filled to its full length."""
    import torch

    ids, end = torch.tensor(prompts).long(), source.config.eos_token_id
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": end}
    new = source.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :]
    return np.pad(new.numpy(), [(0, 0), (0, NEW_TOKENS - new.shape[1])], constant_values=end)


def export(model, prompts, path, longest=256):
    options = {"dynamic_axes": {1: "length"}, "sizes": {"length": range(1, longest + 1)}}
    return ku.export_model(model, path, prompts[:2], format="onnx", **options)


class Unconvertible(keras.Layer):
    def call(self, x):
        return ops.eigh(x[:, :, None] * x[:, None])[0]


def megabytes():
    """Give the memory that this process holds, with the one in which the check opens a file."""
    pids = ["self", *Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()]
    pages = 0
    for pid in pids:
        with contextlib.suppress(OSError):  # It has just ended.
            # Between its fork and its `exec`, a child would count this process's memory again.
            if pid == "self" or b"runtimes.py" in Path(f"/proc/{pid}/cmdline").read_bytes():
                pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextlib.contextmanager
def sampling_memory():
    samples, is_over = [megabytes()], threading.Event()

    def sample():
        while not is_over.wait(0.05):
            samples.append(megabytes())

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        is_over.set()


def without_the_removed_argument():
    """The last release passes jax2onnx an argument that 0.20 refuses. It is false here anyway."""
    import jax2onnx

    convert = jax2onnx.to_onnx
    jax2onnx.to_onnx = lambda *args, enable_double_precision=False, **more: convert(*args, **more)


def cost_of(case, path):
    """Export one case. Give the processor's seconds, and the extra peak of memory in MB."""
    keras.utils.set_random_seed(0)
    if case == "distilgpt2":
        source, prompts = pretrained()
        model = from_hugging_face(source, NEW_TOKENS)
        model(prompts[:2])  # A framework keeps the memory of a call, export or no export.
    else:
        model, prompts = Generator(50, 16, 2, 1, 8), np.int32([[1, 2, 3, 4], [5, 6, 7, 8]])
    start = sum(os.times()[:4])  # With that of the children.
    with sampling_memory() as samples:
        if BACKEND == "jax" and (Path(ku.__file__).parent.parent / "release.zip").exists():
            without_the_removed_argument()
        if case == "refusal":
            with contextlib.suppress(ValueError):
                ku.export_model(Unconvertible(), path, prompts / 9, format="onnx")
        else:
            export(model, prompts, path)
    return sum(os.times()[:4]) - start, max(samples) - samples[0]


def in_fresh_process(case, path, root):
    """Run `cost_of` with the kerasutils in `root`, on one core and with nothing compiled yet."""
    code = f"from benchmarks.generator import cost_of; print(list(cost_of{case, str(path)}))"
    core = {min(os.sched_getaffinity(0))}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=root, preexec_fn=lambda: os.sched_setaffinity(0, core)
    )
    return json.loads(printed.splitlines()[-1])


def with_last_release(root, folder):
    """Put the released package beside a copy of these benchmarks."""
    archive = folder / "release.zip"
    subprocess.run(
        ["git", "archive", "-o", archive, LAST_RELEASE, "kerasutils"], cwd=root, check=True
    )
    shutil.unpack_archive(archive, folder)
    shutil.copytree(root / "benchmarks", folder / "benchmarks")
    return folder


def exports(folder):
    root = Path(__file__).parent.parent
    release = with_last_release(root, folder)
    cases = {"toy": "export and check a one-layer generator"}
    if BACKEND == "jax":
        cases["refusal"] = "refuse a layer that cannot be converted"
    for case, work in cases.items():
        ours, theirs = (in_fresh_process(case, folder / "m.onnx", x)[0] for x in (root, release))
        yield Row(work, "the last release", ours, theirs, None if BACKEND == "tensorflow" else 0.33)

    path = folder / "distilgpt2.onnx"
    seconds, memory = in_fresh_process("distilgpt2", path, root)
    size = path.stat().st_size / 1e6
    yield Row("extra memory to export distilgpt2", "the weights", memory, size, 3, "MB")
    if BACKEND == "torch":  # From the other two, the last release runs out of memory.
        theirs, _ = in_fresh_process("distilgpt2", folder / "m.onnx", release)
        yield Row("export and check distilgpt2", "the last release", seconds, theirs, 0.5)


def serving(path):
    (source, prompts), served = pretrained(), ku.load_export(path)
    for x in (prompts[:1], prompts):
        np.testing.assert_array_equal(served(x), generate(source, x))
        times = race(lambda x=x: served(x), lambda x=x: generate(source, x), rounds=3)
        yield Row(f"onnxruntime, {len(x)} x {NEW_TOKENS} greedy tokens", "generate", *times, 0.5)


def measure():
    if sys.platform != "linux":  # It reads /proc.
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from exports(Path(folder))
        yield from serving(Path(folder, "distilgpt2.onnx"))
