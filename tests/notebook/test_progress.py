import contextlib
import io
import os
import threading

import pytest
from nbformat import v4

import jaxgraph
from jaxgraph.rewrites import Op, rule
from jaxgraph.util import progress
from tests.notebook.kernel import execute
from tests.support import parse

pty = pytest.importorskip("pty")

ERASE = "\r\x1b[K\r"
MODEL = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


class Terminal:
    def __init__(self, screen, stream):
        self._screen, self.stream, self.text = screen, stream, ""

    def wait_for(self, text):
        while text not in self.text:
            self.text += os.read(self._screen, 4096).decode()

    def everything(self):
        print("END", end="", file=self.stream, flush=True)
        self.wait_for("END")
        return self.text.removesuffix("END")


@pytest.fixture
def terminal(monkeypatch):
    """A test must make its stream stderr itself, since pytest resets that after the set-up."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.01)
    screen, keyboard = pty.openpty()
    with open(keyboard, "w") as stream:
        yield Terminal(screen, stream)
    os.close(screen)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_long_compile_shows_its_phase_and_leaves_nothing(terminal, is_interrupted):
    @rule(Op("neg", "x"))
    def slow(b, x):
        terminal.wait_for("jaxgraph: rewriting, ")
        if is_interrupted:
            raise KeyboardInterrupt

    threads = set(threading.enumerate())
    ending = pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext()
    with contextlib.redirect_stderr(terminal.stream), ending:
        jaxgraph.load(parse(MODEL)).compile(rules=[slow])
    assert terminal.everything().endswith(ERASE) and "\n" not in terminal.text
    assert set(threading.enumerate()) <= threads


def test_a_short_compile_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with contextlib.redirect_stderr(terminal.stream):
        jaxgraph.load(parse(MODEL)).compile()
    assert terminal.everything() == ""


def test_compiles_that_overlap_take_turns(terminal):
    with contextlib.redirect_stderr(terminal.stream), contextlib.ExitStack() as first:
        first.enter_context(progress.compiling())("rewrite")
        terminal.wait_for("rewriting")
        with progress.compiling() as begin:
            begin("compile")
            first.close()
            terminal.wait_for("compiling in XLA")
    before, after, rest = terminal.everything().split(ERASE)
    assert "XLA" not in before and "rewriting" not in after and not rest


def test_without_a_terminal_there_is_not_even_a_thread(terminal, tmp_path, monkeypatch):
    def starts_a_thread(stream):
        threads = set(threading.enumerate())
        with contextlib.redirect_stderr(stream), progress.compiling():
            return bool(set(threading.enumerate()) - threads)

    with open(tmp_path / "log", "w") as log:
        assert not starts_a_thread(log)
    assert not any(map(starts_a_thread, (log, None, io.StringIO())))
    assert starts_a_thread(terminal.stream)
    monkeypatch.setenv("TERM", "dumb")
    assert not starts_a_thread(terminal.stream)


@pytest.mark.notebooks
def test_in_a_notebook_it_erases_only_itself(tmp_path):
    code = """
import threading
from jaxgraph.util import progress

progress._QUIET_SECONDS, shown = 0, threading.Event()
publisher = get_ipython().display_pub
publish = publisher.publish

def spy(data, *others, **options):
    publish(data, *others, **options)
    if "compiling in XLA" in data["text/plain"]:
        shown.set()

publisher.publish = spy
print("before", flush=True)
with progress.compiling() as begin:
    begin("compile")
    assert shown.wait(60)
"""
    notebook = execute(v4.new_notebook(cells=[v4.new_code_cell(code)]), tmp_path)
    printed, status = notebook.cells[0].outputs
    assert printed.text == "before\n" and not any(status.data.values())
