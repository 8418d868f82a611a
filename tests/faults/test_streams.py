"""The command, when its output goes to a closed pipe, a full disk, or an odd terminal."""

import io
import os
import re
import sys

import onnx
import pytest

from jaxgraph import cli
from tests.provenance.test_names import chain

NAMES = ["\x1b[2J[/b]a", "\x9b31m[bold]b", "\x1b]0;title\x07c\rd"]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(["层", "second"]), "model.onnx")
    model = chain(NAMES)
    graph = model.graph
    graph.input[0].name = graph.node[0].input[0] = NAMES[0] + "in"
    graph.output[0].name = graph.node[-1].output[0] = NAMES[1] + "out"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAMES[0]
    onnx.save(model, "names.onnx")
    graph.node[0].op_type = graph.node[0].domain = NAMES[0]
    model.opset_import.add(domain=NAMES[0], version=1)
    onnx.save(model, "unsupported.onnx")


def status(line):
    with pytest.raises(SystemExit) as exit:
        cli.main(line.split(" "))
    return exit.value.code or 0


def test_a_pipe_that_closes_costs_neither_the_files_nor_the_status(monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert status("kernels model.onnx --save map.json") == 0
    assert os.path.exists("map.json") and not capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
@pytest.mark.parametrize("line", ["rules", "show model.onnx onnx", "dump model.onnx --json"])
def test_a_full_stdout(line, monkeypatch, capsys):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert status(line) == 2
    assert capsys.readouterr().err == "error: cannot write the output: No space left on device\n"


@pytest.mark.parametrize(("stream", "line"), [("stdout", "rules"), ("stdin", "annotate -")])
def test_a_closed_stream(stream, line, monkeypatch, capsys):
    monkeypatch.setattr(sys, stream, None)
    assert status(line) == 2
    assert "is closed" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["kernels", "explain"])
def test_a_stdout_that_is_not_utf8(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert status(f"{command} model.onnx") == 0
    assert rb"\u5c42" in stream.buffer.getvalue()


def test_a_narrow_terminal_cuts_no_figure(monkeypatch, capsys):
    assert status("dump model.onnx") == 0
    figures = re.findall(r"-?\d\.\d+", capsys.readouterr().out)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert status("dump model.onnx") == 0
    assert re.findall(r"-?\d\.\d+", capsys.readouterr().out) == figures != []


@pytest.mark.parametrize(
    "line",
    [
        *(f"{each} names.onnx" for each in ("run", "kernels", "explain", "dump", "verify")),
        *(f"show names.onnx {form}" for form in ("onnx", "ir")),
        *(f"profile names.onnx --by {by}" for by in ("kernel", "node")),
        *(f"{each} unsupported.onnx" for each in ("run", "diagnose")),
        "diagnose names.onnx",
        "diff names.onnx --no-optimize-b",
        "compare names.onnx --precision-b bfloat16",
        "run names.onnx --shape x=1",
        f"run {NAMES[0]}.onnx",
        f"optimize names.onnx -o {NAMES[0]}",
        "report names.onnx",
    ],
    ids=ascii,
)
def test_names_stay_text(line, capsys):
    os.makedirs(os.path.dirname(NAMES[0]), exist_ok=True)
    assert status(line) in (0, 2)
    shown = "".join(capsys.readouterr())
    assert r"\x1b[2J[/b]a" in shown
    assert shown.replace("\n", "").isprintable()


def test_names_stay_text_in_an_annotated_dump(capsys):
    assert status("run names.onnx --dump-to dump") == status("annotate dump") == 0
    shown = capsys.readouterr().out
    assert r"// onnx: '\x1b[2J[/b]a'" in shown
    assert shown.replace("\n", "").isprintable()
