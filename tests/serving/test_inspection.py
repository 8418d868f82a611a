"""What a program, a conversation or a session shows and dumps is what serves its calls."""

import re

import numpy as np
import pytest

import jaxgraph
from tests.buckets.test_serving import ENCODER, feed
from tests.graphs import compilations
from tests.state import decoders
from tests.state.decoders import STATE, FeedingBack, empty_cache, steps
from tests.support import assert_same, floats, oracle, parse, reference_session

pytestmark = pytest.mark.filterwarnings("error")  # a map that does not fit its dump warns

LENGTHS = {"batch": 1, "seq": range(1, 21), "length": range(1, 21)}
CHAT = {"batch": 1, "new": range(1, 9), "past": range(0, 70), "head_size": decoders.SIZE}


def entry(hlo):
    return re.search(r"^ENTRY .*?\n}", hlo, re.MULTILINE | re.DOTALL)[0]


def signatures(folder):
    """Of the dumped modules, all of which have their names."""
    texts = jaxgraph.annotate(folder)
    final = [text for name, text in texts.items() if "after_optimizations" in name]
    assert all("// onnx: " in text for text in final)
    return [entry(text).partition("\n")[0] for text in final]


def shows(subject, folder):
    saved = jaxgraph.SourceMap.load(folder / "source_map.json")
    is_dumped = entry(subject.hlo()).partition("\n")[0] in signatures(folder)
    return is_dumped and list(saved.kernels()) == list(subject.kernels())


def test_one_conversation_does_not_change_what_another_shows():
    model = jaxgraph.load(proto := decoders.built())
    first, second = model.with_state(STATE), model.with_state(STATE)
    prompt, token = steps(proto, np.ones((1, 5)), [1])
    first.run(prompt)
    shown = first.hlo(), list(first.kernels()), first.report()._html
    second.run(prompt), second.run(token)
    assert (first.hlo(), list(first.kernels()), first.report()._html) == shown
    assert second.hlo() != first.hlo()


def test_a_run_does_not_change_what_a_program_shows():
    model = jaxgraph.load(ENCODER)
    program = model.compile(feed(5), buckets=(buckets := {"seq": [8, 16], "length": [8, 16]}))
    shown = program.hlo()
    model.run(feed(12), buckets=buckets)
    assert program.hlo() == shown


def test_a_run_dumps_the_bucket_that_serves_it(tmp_path):
    model = jaxgraph.load(ENCODER)
    model.run(feed(10)), model.run(feed(11))
    assert_same(model.run(feed(12), dump_to=tmp_path), oracle(ENCODER, feed(12)), terms=1)
    (signature,) = signatures(tmp_path)
    assert "[1,16" in signature and "[1,12" not in signature
    with compilations() as seen:
        model.run(feed(13), dump_to=tmp_path)
    assert not seen


def test_a_range_dumps_each_bucket_once_with_its_map(tmp_path):
    with compilations() as seen:
        program = jaxgraph.load(ENCODER).compile(dims=LENGTHS, dump_to=tmp_path)
        assert shows(program, tmp_path)
        program.warm_up()
        program.run(feed(5))
    assert shows(program, tmp_path)
    assert len(signatures(tmp_path)) == len(seen) == 4  # for 1, 8, 16 and 20


def test_a_conversation_dumps_its_steps(tmp_path):
    decoder = jaxgraph.load(proto := decoders.built()).with_state(STATE, dump_to=tmp_path)
    for inputs in steps(proto, np.ones((1, 5)), [1, 1]):
        decoder.run(inputs)
        assert shows(decoder, tmp_path)
    assert len(signatures(tmp_path)) == 2
    assert "input_output_alias" in decoder.hlo()


@pytest.mark.parametrize("kind", ["spelled_out", "built"])
def test_after_a_warm_up_no_conversation_compiles(kind):
    model = jaxgraph.load(proto := getattr(decoders, kind)())
    dims = {k: x for k, x in CHAT.items() if kind == "built" or k != "head_size"}
    model.with_state(STATE, dims=dims).warm_up()
    for prompt, turns in [(1, [1, 1, 1]), (7, [1] * 50 + [4, 1, 1, 3, 1])]:
        decoder = model.with_state(STATE)
        expected = FeedingBack(reference_session(proto), empty_cache(1))
        with compilations() as seen:
            for inputs in steps(proto, np.ones((1, prompt)), turns):
                assert_same(decoder.run(inputs), expected(inputs))
        assert not seen


def test_a_session_warms_up_and_shows_its_last_call():
    session = jaxgraph.InferenceSession(ENCODER, dims=LENGTHS)
    assert session.explain("mean").fate == "computed"
    session.warm_up()
    with compilations() as seen:
        for seq in range(20, 0, -1):
            assert_same(
                session.run(None, feed(seq)), [*oracle(ENCODER, feed(seq)).values()], terms=1
            )
    assert not seen
    profile = session.profile(feed(11), runs=1)
    assert "[1,16" in session.hlo()
    assert {k.name for k in profile.kernels if k.nodes} <= {k.name for k in session.kernels()}
    assert session.run(["y"], feed(30))[0].shape == (1, 30, 6)  # beyond its dims


def test_a_warm_up_needs_the_sizes():
    with pytest.raises(jaxgraph.Error, match="give a size for 'batch' and 'seq'"):
        jaxgraph.InferenceSession(ENCODER).warm_up()
    with pytest.raises(jaxgraph.Error, match="no input has the dimension 'sequence'"):
        jaxgraph.InferenceSession(ENCODER, dims={"sequence": range(9)})
    with pytest.raises(jaxgraph.Error, match="a rising range"):
        jaxgraph.load(decoders.built()).with_state(STATE, dims=CHAT | {"new": range(0)})


def test_a_model_that_begins_with_a_branch_has_a_map_for_each_module(tmp_path):
    decoder = jaxgraph.load(decoders.merged()).with_state(STATE, dump_to=tmp_path)
    for use_cache in np.array([[False], [True]]):
        decoder.run({"x": floats(1, 1, 8), "heard": floats(1, 6, 8), "use_cache": use_cache})
    annotated = "".join(jaxgraph.annotate(tmp_path).values())
    assert "// onnx: " in annotated
    modules = list(tmp_path.glob("module_*.before_optimizations.txt"))
    assert len(modules) == len(list(tmp_path.glob("module_*.source_map.json")))


def test_a_run_that_a_later_stage_refuses_leaves_that_stage_its_map(tmp_path):
    proto = parse("g (float[n] x, int64[1] i) => (y) { z = NonZero(x)  y = Gather<axis=1>(z, i) }")
    with pytest.raises(jaxgraph.Error, match="out of range"):
        jaxgraph.load(proto).run({"x": floats(4), "i": np.array([9])}, dump_to=tmp_path)
    assert len(signatures(tmp_path)) == 2
