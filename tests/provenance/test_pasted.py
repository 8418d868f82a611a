"""A dump that went through a log, a terminal or a chat is annotated as the clean one is."""

import functools
import gzip
import textwrap

import pytest

import jaxgraph
from tests.provenance.networks import compiled, looping

PREFIXES = {
    "glog": "I0412 10:15:{i:02}.{i:06} {i:7} service.cc:{i}] ",
    "absl": "I0000 00:00:1712916932.{i:06}   {i} dump.cc:562] ",
    "tsl": "2025-04-12 10:15:32.{i:06}: I external/xla/xla/service/gpu/gpu_compiler.cc:{i}] ",
    "logging": "INFO:jax._src.compiler:",
    "logging with a format": "2025-04-12 10:15:32,{i:03} - serve.model - DEBUG - ",
    "github actions": "2025-04-12T10:15:32.{i:07}Z ",
    "docker compose": "\x1b[36mserver-1  |\x1b[0m ",
    "kubectl": "[pod/serve-7d9f8b-x2x9z/jax] 2025-04-12T10:15:32.{i}Z I0412 10:15:32.1 7 a.cc:1] ",
    "syslog": "Apr 12 10:15:32 gpu-node-3 python[{i}]: ",
    "ray": "(Worker pid=4312, ip=10.0.0.7) ",
    "quote": "> ",
    "cat -n": "{i:6}\t",
    "grep -n": "module_0001.jit_f.txt:{i}:",
}


@pytest.fixture(params=["hlo", "stablehlo"])
def text(request):
    return getattr(compiled(looping), request.param)().strip() + "\n"


@functools.cache
def annotated(text):
    result = jaxgraph.annotate(text, compiled(looping).source_map())
    assert "// onnx: " in result
    return result


def logged(text, prefix):
    lines = enumerate(text.splitlines())
    return "".join((prefix.format(i=i) + line).rstrip() + "\n" for i, line in lines)


@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
def test_a_prefix_on_every_line(text, prefix):
    assert annotated(logged(text, prefix)) == annotated(logged(text, ""))


def test_a_prefix_on_the_first_line_alone(text):
    assert annotated(f"INFO:root:The module is: {text}") == annotated(text)


def test_a_gzipped_log_from_windows(text, tmp_path):
    log = logged(text, PREFIXES["glog"]).replace("\n", "\r\n")
    (tmp_path / "job.log.gz").write_bytes(gzip.compress(log.encode("utf-8-sig")))
    assert annotated(tmp_path / "job.log.gz") == annotated(logged(text, "")).replace("\n", "\r\n")


def test_a_byte_order_mark_in_a_string(text):
    assert annotated("\ufeff" + text) == annotated(text)


def test_the_text_around_it_stays(text):
    before, after = "Why is %dot = f32[2] slow?\n\n```mlir\n", "```\nThanks!\n"
    assert annotated(before + text + after) == before + annotated(text) + after


def test_an_indented_block(text):
    assert annotated(textwrap.indent(text, "    ")) == annotated(text)


def test_a_log_with_the_dumps_of_two_writers_and_other_lines(text):
    one, other = logged(text, PREFIXES["glog"]), logged(text, PREFIXES["tsl"])
    clean = annotated(logged(text, ""))
    assert annotated(f"{one}Compiling again\n{other}") == f"{clean}Compiling again\n{clean}"


def test_a_log_that_is_cut_off_is_refused(text):
    with pytest.raises(jaxgraph.Error, match="cut off"):
        jaxgraph.annotate(logged(text[: len(text) * 3 // 4], PREFIXES["glog"]))
