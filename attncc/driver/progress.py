"""A line on the terminal during a long compilation."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from time import monotonic

from tqdm import tqdm

PATIENCE = 3.0
"""The seconds of a wait that pass in silence."""

_SHORTEST_BREAK = 1.0
"""Compilations with fewer seconds between them make one wait."""

_TICK = 0.5


class _Line:
    """There is one for the process. A compilation that finds it taken shows nothing more."""

    def __init__(self) -> None:
        self._taken = threading.Lock()
        self._began = self._ended = -math.inf

    @contextlib.contextmanager
    def compiling(self, kernel: str) -> Iterator[None]:
        """Show the kernel's name and the time so far, and erase them at the end."""
        if not (sys.stderr and sys.stderr.isatty() and self._taken.acquire(blocking=False)):
            yield
            return
        if monotonic() - self._ended > _SHORTEST_BREAK:
            self._began = monotonic()
        done = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(kernel, done), daemon=True)
        try:
            with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
                ticker.start()
            yield
        finally:
            done.set()
            self._ended = monotonic()
            self._taken.release()
            if ticker.is_alive():
                ticker.join()

    def _tick(self, kernel: str, done: threading.Event) -> None:
        def text() -> str:
            return f"attncc: compiling {kernel} ({monotonic() - self._began:.0f} s)"

        if done.wait(self._began + PATIENCE - monotonic()):
            return
        with tqdm(desc=text(), bar_format="{desc}", leave=False) as line:
            while not done.wait(_TICK):
                line.set_description_str(text())


compiling = _Line().compiling
