"""Runs the examples of a page of the manual, in order, in a folder that holds `demo.onnx`.

An example is a Python block, a `jaxgraph` line in a shell block, or such a line in the prose that
names an .onnx file. A block that cannot run here begins with `# Not run in CI:` and the reason.
A page that tells its reader to set `JAX_NUM_CPU_DEVICES` is run with that setting.
"""

import contextlib
import re
import shlex
import sys
from pathlib import Path

import onnx
import pytest

from jaxgraph import cli
from jaxgraph.cli import demo_network

NOT_RUN = re.compile(r"# Not run in CI: \w")
_PYTHON, _SHELL, _OUTPUT = ("python", "py"), ("sh", "bash", "shell"), ("", "text", "json")
_CODE = re.compile(
    r"^(?P<margin> *)```(?P<language>\w*)\n(?P<block>.*?)^ *```"
    r"|`(?P<span>jaxgraph [^`]*\.onnx[^`]*)`",
    re.DOTALL | re.MULTILINE,
)


def examples(text):
    """Pairs of "python" and its source, or of "command" and its words."""
    for found in _CODE.finditer(text):
        if found["span"]:
            yield "command", shlex.split(found["span"])[1:]
            continue
        language, block = found["language"], re.sub(f"(?m)^{found['margin']}", "", found["block"])
        assert language in (*_PYTHON, *_SHELL, *_OUTPUT), f"is a {language} block an example?"
        if NOT_RUN.match(block):
            continue
        if language in _PYTHON:  # with the page's own line numbers, for the traceback
            yield "python", "\n" * text.count("\n", 0, found.start("block")) + block
        for line in block.replace("\\\n", "").splitlines() if language not in _PYTHON else ():
            if command := re.match(r"(?:\$ )?jaxgraph (.*)", line):
                yield "command", shlex.split(command[1], comments=True)


def marks(source):
    """The markers for the tools that this code needs."""
    signs = {"gpu_compiler": "[ah]100", "graphviz": r"\.draw\("}
    return [getattr(pytest.mark, name) for name, sign in signs.items() if re.search(sign, source)]


def devices(text):
    found = re.search(r"JAX_NUM_CPU_DEVICES=(\d+)", text)
    return int(found[1]) if found else None


def run(page, folder):
    names = {}
    with contextlib.chdir(folder):
        onnx.save(demo_network.build(), "demo.onnx")
        for kind, example in examples(page.read_text("utf-8")):
            if kind == "python":
                exec(compile(example, page, "exec"), names)
                continue
            with pytest.raises(SystemExit) as exit:
                cli.main(example)
            assert not exit.value.code, f"jaxgraph {shlex.join(example)}"


if __name__ == "__main__":
    run(*map(Path, sys.argv[1:]))
