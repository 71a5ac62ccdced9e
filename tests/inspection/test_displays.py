"""The report as text and as HTML."""

from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import kerasutils as ku
from kerasutils.inspection import Call, Choice, RunReport, Summary
from tests.helpers import Fn

pytestmark = pytest.mark.slow_on("jax", "tensorflow")  # The displays read only plain records.


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts, self.open_texts, self._folds = [], [], [], 0
        self.feed(report._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._folds += tag == "details"

    def handle_endtag(self, tag):
        self._folds -= tag == "details"

    def handle_data(self, data):
        self.texts.append(data.strip())
        if not self._folds:
            self.open_texts.append(data.strip())


def test_the_tree():
    flip, log = L.Rescaling(-1, name="flip"), L.Activation(ops.log, name="log")
    model = keras.Sequential([keras.Sequential([flip], name="block"), log], name="net")
    assert str(ku.inspect_run(model, np.float32([[-1, -1, 0, 2]]))).splitlines() == [
        "layer                 output          min  mean  max  values",
        "net (Sequential)      float32 (1, 4)    0     0    0  █         1 NaN, 1 -inf",
        "├ block (Sequential)  float32 (1, 4)   -2     0    1  ▄    ▄ █",
        "│ └ flip (Rescaling)  float32 (1, 4)   -2     0    1  ▄    ▄ █",
        "└ log (Activation)    float32 (1, 4)    0     0    0  █         1 NaN, 1 -inf ◀",
        "",
        "4 calls.",
        "`net/log` makes NaN and -inf from finite values, in its output.",
    ]


@pytest.mark.parametrize("name", ['<script>[red]&amp;"', ":smile:\\", "a\x1b[2J\nb"])
def test_a_name_stays_text(name):
    layer = Fn(lambda x: ku.smart_cond(True, lambda: ops.log(ku.watch(x, name)), lambda: x))
    layer.name = name
    report, shown = (
        ku.inspect_run(layer, [-1.0]),
        name.replace("\x1b", r"\x1b").replace("\n", r"\n"),
    )
    assert str(report).count(shown) == 4
    assert set((page := Page(report)).tags) <= {
        *("div", "style", "p", "section", "span", "i", "svg", "path")
    }
    assert page.texts.count(shown) == 3


def many_calls(blocks, each):
    y = [Summary((2, 3), "float32", 0.0, 1.0, 0.5, histogram=(1,) * 16)]
    calls = [Call("net", "net", "Model", 0, outputs=y)]
    for i in range(blocks):
        calls.append(Call(f"block{i}", f"net/block{i}", "Block", 1, outputs=y))
        calls += [Call(f"d{i}.{j}", f"net/block{i}/d", "Dense", 2, outputs=y) for j in range(each)]
    control = [Choice("loop", call.path, 3, "a.py:1") for call in calls]
    return RunReport(calls, {}, control, first_nonfinite=calls[601])


@pytest.mark.parametrize(("blocks", "each"), [(1000, 0), (20, 49), (1, 1000), (250, 3)])
def test_a_thousand_calls_fold_around_the_one_at_fault(blocks, each):
    report = many_calls(blocks, each)
    text, page = str(report), Page(report)
    assert len(text.splitlines()) < 90
    assert max(map(len, text.splitlines())) < 100
    assert f"{report.first_nonfinite.name} (" in text
    assert report.first_nonfinite.name in page.open_texts
    assert sum(text in ("Block", "Dense") for text in page.open_texts) < 80
    assert {call.name for call in report.calls} <= set(page.texts)
    assert report.to_text(max_rows=None).count("float32") == len(report.calls)


def test_choices_are_summed_for_each_site_and_routes_get_bars():
    values = {"cond": [True, False, True], "loop": [2, 5], "route": [(1, 0, 3), (1, 0, 5)]}
    control = [Choice(kind, "net", v, "/src/a.py:7") for kind in values for v in values[kind]]
    report = RunReport([Call("net", "net", "Model", 0)], {}, control)
    assert str(report).splitlines()[3:7] == [
        "control  in   line    rows  chose",
        "cond     net  a.py:7        True (2), False (1), in 3 runs",
        "loop     net  a.py:7        2 to 5 steps, in 2 runs",
        "route    net  a.py:7  ▂ █   10 rows: 2, 0, 8, in 2 runs",
    ]
    assert Page(report).tags.count("svg") == 1
