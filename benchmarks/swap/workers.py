"""Processes that run one task at a time, and are replaced if it hangs, crashes or faults the GPU."""

import contextlib
import multiprocessing
import os
import queue
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

_parent: Connection | None = None


class TaskError(Exception):
    def __init__(self, reason: str, stage: Any = None):
        super().__init__(reason)
        self.stage = stage
        """What the task had last announced."""


def reason_for(error: BaseException) -> str:
    """The root cause in a line."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"[:300]


def announce(stage: Any, seconds: float) -> None:
    """Called by a task, to say what it does next and how long that may take."""
    if _parent:
        _parent.send(("stage", (stage, seconds)))


def _serve(parent: Connection, other_end: Connection, niceness: int) -> None:
    global _parent
    _parent = parent
    other_end.close()  # so that the pipe ends if the parent is killed
    os.nice(niceness)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            task, args = parent.recv()
            try:
                parent.send(("done", task(*args)))
            except Exception as error:
                traceback.print_exc(limit=-4)
                parent.send(("failed", reason_for(error)))


class Worker:
    def __init__(self, uses_gpu: bool):
        """A fork starts at once, but cannot be trusted with CUDA. Those that compile give way to those that time."""
        self._uses_gpu = uses_gpu
        self._start("spawn" if uses_gpu else "fork")

    def _start(self, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe()
        niceness = 0 if self._uses_gpu else 10
        self._process = context.Process(target=_serve, args=(theirs, self._pipe, niceness), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)

    def run(self, seconds: float, task: Callable[..., Any], *args: Any) -> Any:
        stage, kind, value = None, "stage", None
        try:
            self._pipe.send((task, args))
            while kind == "stage" and self._pipe.poll(seconds):
                kind, value = self._pipe.recv()
                if kind == "stage":
                    stage, seconds = value
        except (EOFError, OSError):
            self._process.join(1)
            kind, value = "crashed", f"its process ended with status {self._process.exitcode}"
        if kind == "done":
            return value
        if kind != "failed" or self._uses_gpu:  # a fault spoils the process's CUDA context
            self.stop()
            self._start("spawn")  # by now there are threads, which a fork would not survive
        raise TaskError(f"it took over {seconds:.0f} s" if kind == "stage" else str(value), stage)


class Pool:
    """Lends workers to threads. Make it before starting any."""

    def __init__(self, size: int, uses_gpu: bool = False):
        self.workers = [Worker(uses_gpu) for _ in range(size)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.workers:
            self._idle.put(worker)

    @contextlib.contextmanager
    def lend(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def run(self, seconds: float, task: Callable[..., Any], *args: Any) -> Any:
        with self.lend() as worker:
            return worker.run(seconds, task, *args)

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
