"""One backend's process, seen from the runner. It may crash or hang at any time."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from typing import IO, Any

from kerasutils.testing._report import Result

CROSS_BACKEND = "cross_backend"
_START_UP_SECONDS = 300


class Worker:
    def __init__(self, backend: str, job: dict[str, Any], timeout: float) -> None:
        self.backend, self._job, self._timeout = backend, job, timeout
        # Why the layer could not even be made: a wrong call, if every backend says so.
        self.refusal: str | None = None
        self._broken: str | None = None
        self._process: subprocess.Popen | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def ask(self, name: str) -> Result:
        """Run one check, in a new process if the last one died."""
        if self._process is None and self._broken is None:
            self._start()
        if self._broken is not None:
            return Result(name, "failed", self._broken)
        return self._request(name, self._timeout)

    def stop(self) -> None:
        """End the process for good."""
        self._broken = self._broken or "The run was stopped."
        self._kill()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kerasutils.testing.runner._serve", repr(self._job)],
            # The backends share a GPU, so none may claim all its memory.
            env=os.environ | {"KERAS_BACKEND": self.backend} | _SHARE_GPU,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._replies = queue.Queue()
        threading.Thread(
            target=_forward, args=(self._process.stdout, self._replies), daemon=True
        ).start()
        # The user's timeout covers importing their layer, but not importing the framework.
        result = self._request("start", _START_UP_SECONDS)
        if result.status == "passed":
            result = self._request("load", self._timeout)
            if result.status == "failed" and self._process is not None:
                self.refusal = result.message
        if result.status == "failed":
            self._broken = result.message

    def _request(self, name: str, timeout: float) -> Result:
        process = self._process
        assert process is not None
        assert process.stdin is not None
        try:
            print(name, file=process.stdin, flush=True)
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            seen = f"hung: no answer in {timeout:g} s. If the layer is only slow, raise --timeout"
        except BrokenPipeError:
            seen = f"crashed with exit status {process.wait()}"
        else:
            if reply:
                return Result(name, *json.loads(reply))
            seen = f"crashed with exit status {process.wait()}"
        self._kill()
        return Result(name, "failed", f"The process {seen}.")

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()  # type: ignore[union-attr]


_SHARE_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def _forward(stream: IO[str], replies: "queue.Queue[str]") -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")
