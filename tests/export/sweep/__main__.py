"""Export each op and stock layer of Keras, and judge the files: `python -m tests.export.sweep`.

`KERAS_BACKEND` chooses the backend. The status is 1 if a file was approved and is wrong, or if
Keras's own export gets right what ours refuses.
"""

import argparse
import collections
import tempfile
from pathlib import Path

from tests.export.runtimes import SUFFIXES
from tests.export.sweep import cases, judging


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=cases.NAMES, help="by default, every case")
    parser.add_argument("--format", choices=SUFFIXES, default="onnx")
    options, counts = parser.parse_args(), collections.Counter()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = judging.judge(name, options.format, Path(folder))
        counts[verdict] += 1
        if verdict != judging.RIGHT:
            print(f"{name}: {verdict}. {detail[:240]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts[judging.WRONG] or counts[judging.MISSED]))


if __name__ == "__main__":
    raise SystemExit(main())
