"""`jaxgraph.InferenceSession` beside ONNX Runtime's."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import jaxgraph
from tests.graphs import compilations
from tests.support import assert_same, floats, parse

MODEL = parse(
    """g (float[n, 2] x, int64[?] ids, seq(float[2]) items, float[2] shift)
        => (float[n, 2] y, float[m, 2] rows, int64 count) {
        y = Add(x, shift)  rows = Gather(x, ids)  count = SequenceLength(items) }""",
    shift=floats(2),
)
MODEL.producer_name, MODEL.domain, MODEL.model_version = "maker", "example.org", 7
MODEL.doc_string, MODEL.graph.doc_string = "über", "a graph"
onnx.helper.set_model_props(MODEL, {"labels": "cat, dog"})
BYTES = MODEL.SerializeToString()
FEED = {"x": floats(3, 2), "ids": np.array([2, 0]), "items": [floats(2)]}
CPU = "CPUExecutionProvider"


@pytest.fixture(scope="module")
def sessions():
    return jaxgraph.InferenceSession(BYTES), onnxruntime.InferenceSession(BYTES, providers=[CPU])


@pytest.mark.parametrize("names", [None, [], ["count", "y"], ["rows", "rows"]])
def test_run(sessions, names):
    assert_same(*(each.run(names, FEED) for each in sessions))


def test_what_it_says_of_the_model(sessions):
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in sessions)
        assert ours == theirs
    ours, theirs = (each.get_modelmeta() for each in sessions)
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if name[0] != "_"}
    for method in ("get_providers", "get_provider_options"):
        assert getattr(sessions[0], method)() == getattr(sessions[1], method)()


def test_a_subset_computes_only_what_it_needs(sessions):
    feed = FEED | {"ids": np.array([2, 9])}
    assert_same(sessions[0].run(["y"], feed), sessions[1].run(["y"], FEED))
    with pytest.raises(jaxgraph.Error, match="index 9"):
        sessions[0].run(None, feed)
    with compilations() as seen:
        sessions[0].run(["y"], FEED)
    assert not seen


def test_default_options_are_taken_silently():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        session = jaxgraph.InferenceSession(BYTES, options, [CPU], [{}])
    assert session.get_session_options() is options


def test_what_it_cannot_honour_gets_a_warning():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    providers = ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {}), (CPU, {"use_arena": 0})]
    with pytest.warns(UserWarning) as caught:
        session = jaxgraph.InferenceSession(BYTES, sess_options=options, providers=providers)
    subjects = ["intra_op_num_threads", "CoreML", "JAX sees no GPU", "use_arena"]
    assert all(x in str(each.message) for x, each in zip(subjects, caught, strict=True))
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda s: s.run(["row"], FEED), "no output 'row'. Did you mean 'rows'"),
        (lambda s: s.run("y", FEED), "a list of names"),
        (lambda s: s.run(None, {"x": FEED["x"]}), "missing input: 'ids'"),
        (lambda s: s.io_binding(), "with_state"),
        (lambda s: s.set_providers(CPU), "a list of names"),
        (lambda s: s.set_providers([CPU], [{}, {}]), "provider_options"),
        (lambda s: jaxgraph.InferenceSession(BYTES, {"threads": 1}), "SessionOptions"),
        (
            lambda s: jaxgraph.InferenceSession(BYTES, precison="float16"),
            "Did you mean 'precision'",
        ),
    ],
)
def test_refusals(sessions, call, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        call(sessions[0])
