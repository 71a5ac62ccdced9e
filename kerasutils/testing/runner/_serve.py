"""Inside one backend's process: read each request as a line of JSON, and answer in another."""

import collections
import hashlib
import json
import os
import queue
import shutil
import sys
import threading
from pathlib import Path
from typing import IO, Any

from kerasutils._probing.errors import reason_of
from kerasutils.testing._examination import Examination, Unmade
from kerasutils.testing.runner._across import cross_backend_checks
from kerasutils.testing.runner._targets import read_target
from kerasutils.testing.runner._worker import CROSS_BACKEND


def _load(job: dict[str, Any]) -> tuple[dict[str, Examination], list[str]]:
    wants_across = CROSS_BACKEND not in job["skip"] and CROSS_BACKEND in (
        job["checks"] or [CROSS_BACKEND]
    )
    own = {key: [name for name in job[key] if name != CROSS_BACKEND] for key in ("checks", "skip")}
    # Comparing backends means nothing for a layer that cannot be called.
    own["checks"] = own["checks"] or (["outputs"] if job["checks"] else None)  # type: ignore[assignment]
    found, without_case = read_target(job | own)
    by_name: dict[str, Examination] = {}
    counts: collections.Counter[str] = collections.Counter()
    for each in found:
        counts[each.name] += 1
        name = each.name if counts[each.name] == 1 else f"{each.name} ({counts[each.name]})"
        by_name[name] = each
        is_part = job["target"].endswith(".keras") and each is not found[-1]
        if wants_across and not is_part and not isinstance(each, Unmade):
            folder = Path(job["folder"], hashlib.sha256(name.encode()).hexdigest())
            each.checks = {**each.checks, **cross_backend_checks(folder, job["backends"])}
            each.plan = each.plan._replace(names=[*each.plan.names, CROSS_BACKEND])
    return by_name, without_case


def _listen(stream: IO[str], requests: "queue.Queue[list]", folder: str) -> None:
    for line in stream:
        requests.put(json.loads(line))
    # The command has been killed, and could not clean up.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    job = json.loads(sys.argv[1])
    # The layer may print or read: keep both streams to ourselves.
    stream, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[list] = queue.Queue()
    threading.Thread(target=_listen, args=(stream, requests, job["folder"]), daemon=True).start()
    examinations: dict[str, Examination] = {}
    while True:
        reply: Any = {}
        match requests.get():
            case ["load", fatal]:
                try:
                    examinations, without_case = _load(job)
                except Exception as error:
                    reply = {"refusal": f"cannot use {job['target']}: {reason_of(error)}"}
                else:
                    plans = {name: each.plan.names for name, each in examinations.items()}
                    reply = {"plans": plans, "without_case": without_case}
                    for layer, name in fatal:
                        examinations[layer].note_crash(name)
            case ["check", layer, name]:
                result = examinations[layer].result(name)
                reply = [result.status, result.message]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
