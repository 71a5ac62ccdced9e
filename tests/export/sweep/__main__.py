"""Export each op and stock layer of Keras, and judge the files: `python -m tests.export.sweep`.

`KERAS_BACKEND` chooses the backend. The status is 1 if a file was approved and is wrong, or if
Keras's own export gets right what ours refuses.
"""

import argparse
import collections
import json
import random
import tempfile
from pathlib import Path

from tests.export.runtimes import SUFFIXES
from tests.export.sweep import cases, judging

ENDED = "ended the sweep's process"


def read(log):
    """Give the verdict and the detail of each case. A case's last line counts."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {name: outcome for name, *outcome in map(json.loads, lines)}


def note(log, name, *outcome):
    with log.open("a") as file:
        print(json.dumps([name, *outcome]), file=file)


def sweep(names, format, log, count):
    names = sorted(set(names) - set(read(log)))
    random.Random(0).shuffle(names)  # So that a part is a fair sample.
    for name in names[:count]:
        note(log, name, ENDED, "")
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judging.judge(name, format, Path(folder))
        note(log, name, verdict, detail)
        if verdict != judging.RIGHT:
            print(f"{name}: {verdict}. {detail[:240]}", flush=True)
    return collections.Counter(verdict for verdict, _ in read(log).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.NAMES, help="by default, every case")
    parser.add_argument("--format", choices=SUFFIXES, default="onnx")
    parser.add_argument(
        "--log", type=Path, help="keeps the verdicts, for a later run to go on from"
    )
    parser.add_argument("--count", type=int, help="how many more cases to run, in a mixed order")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = options.log or Path(folder, "log")
        counts = sweep(options.names, options.format, log, options.count)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts[judging.WRONG] or counts[judging.MISSED] or counts[ENDED]))


if __name__ == "__main__":
    raise SystemExit(main())
