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

CROSS_BACKEND, SAVE = "cross_backend", "save"
_START_UP_SECONDS = 300


class _Ended(Exception):
    """The process crashed or hung."""


class Worker:
    def __init__(self, backend: str, job: dict[str, Any], timeout: float) -> None:
        self.backend, self._job, self._timeout = backend, job, timeout
        self.plans: dict[str, list[str]] = {}  # The names of each layer's checks.
        self.without_case: list[str] = []
        # Why the target could not even be read: a wrong call, if every backend says so.
        self.refusal: str | None = None
        self._fatal: list[list[str]] = []  # Each layer and check that ended a process.
        self._is_stopped, self._lock = False, threading.Lock()
        self._process: subprocess.Popen | None = None
        self._replies: queue.Queue[str] = queue.Queue()

    def start(self) -> str | None:
        """Start a process that reads the target, and say what went wrong, if anything."""
        with self._lock:
            if self._is_stopped:
                return "The run was stopped."
            self._process = process = subprocess.Popen(
                [sys.executable, "-m", "kerasutils.testing.runner._serve", json.dumps(self._job)],
                # Its temporary files go where they are removed even if it is killed.
                env=os.environ
                | {"KERAS_BACKEND": self.backend, "TMPDIR": self._job["folder"]}
                | _SHARE_GPU,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        self._replies = queue.Queue()
        threading.Thread(target=_forward, args=(process.stdout, self._replies), daemon=True).start()
        try:  # The user's timeout covers importing their layers, but not importing the framework.
            self._request(["start"], _START_UP_SECONDS)
            reply = self._request(["load", self._fatal], self._timeout)
        except _Ended as ended:
            return str(ended)
        self.refusal = reply.get("refusal")
        self.plans, self.without_case = (
            self.plans or reply.get("plans", {}),
            reply.get("without_case", []),
        )
        return self.refusal

    def ask(self, layer: str, name: str) -> Result:
        """Run one check, in a new process if the last one died."""
        if self._process is None and (failure := self.start()) is not None:
            return Result(name, "failed", failure, layer=layer)
        try:
            status, message = self._request(["check", layer, name], self._timeout)
        except _Ended as ended:
            self._fatal.append([layer, name])
            status, message = "failed", str(ended)
        return Result(name, status, message, layer=layer)

    def stop(self) -> None:
        """End the process for good."""
        with self._lock:
            self._is_stopped = True
        self._kill()

    def _request(self, request: list, timeout: float) -> Any:
        process: Any = self._process
        if process is None:
            raise _Ended("The run was stopped.")
        try:
            print(json.dumps(request), file=process.stdin, flush=True)
            if reply := self._replies.get(timeout=timeout):
                return json.loads(reply)
            seen = f"crashed with exit status {process.wait()}"
        except queue.Empty:
            seen = f"hung: no answer in {timeout:g} s. If the layer is only slow, raise --timeout"
        except (BrokenPipeError, ValueError):  # The pipe is closed.
            seen = f"crashed with exit status {process.wait()}"
        self._kill()
        raise _Ended(f"The process {seen}.")

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()  # type: ignore[union-attr]


# The backends share a GPU, so none may claim all its memory.
_SHARE_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def _forward(stream: IO[str], replies: "queue.Queue[str]") -> None:
    with stream:
        for line in stream:
            replies.put(line)
    replies.put("")
