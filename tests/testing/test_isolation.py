"""A check leaves the process as it found it, and gives every thread the same results."""

import json
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from kerasutils.testing import layer_report, model_report
from tests.helpers import randn, run_python

X = randn(4, 3)
SCRIPT = """
import json, logging, os, pickle, random, sys, threading, warnings
import keras, numpy as np
from kerasutils import testing

def state():
    found = {
        "generators": pickle.dumps([random.getstate(), np.random.get_state()]),
        "logging": (list(logging.root.handlers), logging.root.level),
        "hooks": (sys.gettrace(), sys.getprofile()),
        # torch's exporter makes a hidden progress bar, and tqdm then keeps one idle thread.
        "threads": [each.name for each in threading.enumerate() if each.name != "tqdm_monitor"],
        "keras": (keras.config.dtype_policy().name, dict(keras.saving.get_custom_objects())),
        # Python itself adds this entry when it is first read.
        "layer": {"__annotations__": {}, **vars(keras.Layer)},
        "files": os.listdir(),
        "ignores all": [f for f in warnings.filters if f[0] == "ignore" and f[2] is Warning],
    }
    if keras.backend.backend() == "jax":
        import jax
        found |= {name: jax.config.values[name] for name in SETTINGS}
    if keras.backend.backend() == "torch":
        import torch
        found["torch"] = (torch.get_rng_state().tolist(), torch.is_grad_enabled())
    return found

SETTINGS = list(__import__("jax").config.values) if keras.backend.backend() == "jax" else []
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
before = state()
testing.check_model(model, np.ones((2, 3)), also=["export"])
testing.check_layer(lambda: keras.layers.Dense(2), np.ones((2, 3)), checks=["mixed_precision"])
after = state()
print(json.dumps([name for name in before if before[name] != after[name]]))
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""


@pytest.mark.slow
def test_a_fresh_process_is_left_as_it_was_and_sends_no_usage_data(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    # Should the switch not be set in time, the process ends before the runtime can start.
    guard = (
        "import os, sys\n"
        "def guard(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'onnxruntime':\n"
        "        os.environ.get('ORT_DISABLE_TELEMETRY') == '1' or os._exit(3)\n"
        "sys.addaudithook(guard)\n"
    )
    run = run_python("-c", guard + SCRIPT, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    changed, switch = run.stdout.splitlines()[-2:]
    assert (json.loads(changed), switch) == ([], "1")


class Noisy(keras.Layer):
    def call(self, x):
        return x + np.random.normal()


def test_taking_a_model_apart_draws_nothing_from_the_callers_generators():
    model = keras.Sequential([keras.Input((3,)), Noisy(), keras.layers.Dropout(0.5)])

    def draws(between):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(1)
        between()
        return np.random.rand(), repr(keras.random.dropout(keras.ops.ones(32), 0.5))

    assert draws(lambda: model_report(model, X, checks=["shapes"])) == draws(lambda: None)


def test_eight_threads_get_what_one_gets():
    def check(seed):
        return str(layer_report(Noisy, X, checks=["outputs", "build"], seed=seed))

    alone, state = list(map(check, range(8))), np.random.get_state()[1].tolist()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(check, range(8))) == alone
    assert np.random.get_state()[1].tolist() == state
