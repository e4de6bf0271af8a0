"""A long compilation shows a line on a terminal, and nowhere else."""

import io
import sys
import threading

import pytest
import torch
import triton.language as tl

import attncc
from attncc.driver import compiled, progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        self.written.set()
        return super().write(text)


def square(x, out):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tile = tl.load(x + offsets)
    tl.store(out + offsets, tl.dot(tile, tile))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_a_line_only_on_a_terminal(is_terminal, monkeypatch, tmp_path):
    screen, emit = Screen(is_terminal), compiled.emit_gluon

    def slow_emit(kernel):
        screen.written.wait(60 if is_terminal else 0.2)
        return emit(kernel)

    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(compiled, "emit_gluon", slow_emit)
    attncc.jit(square, strict=True).compile(torch.bfloat16, torch.float32)
    if is_terminal:
        *_, shown, erased, rest = screen.getvalue().split("\r")
        assert shown.startswith("attncc: compiling square (")
        assert erased.isspace() and len(erased) >= len(shown.rstrip()) and not rest
    else:
        assert not screen.getvalue()


def test_a_short_wait_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(True))
    monkeypatch.setattr(progress, "PATIENCE", 3600)
    with progress.compiling("quick"):
        pass
    assert not screen.getvalue()


def test_short_compilations_in_a_row_make_one_wait(monkeypatch):
    clock, line = [0.0], progress._Line()
    monkeypatch.setattr(sys, "stderr", screen := Screen(True))
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    monkeypatch.setattr(progress, "PATIENCE", 100)
    with line.compiling("first"):
        clock[0] += 100
    screen.written.clear()
    with line.compiling("second"):
        assert screen.written.wait(60)
    assert "compiling second (100 s)" in screen.getvalue()


def test_a_compilation_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(sys, "stderr", screen := Screen(True))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with progress.compiling("late"):
        pass
    assert not screen.getvalue()
