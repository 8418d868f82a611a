import collections

import onnx

import jaxgraph
from jaxgraph import ir
from tests.support import assert_same, oracle, reference_session


def round_trip(model, feed, tolerance=1e-5, **options):
    """The export is valid, agrees with the oracle, and loads with the same original nodes."""
    program = jaxgraph.load(model).compile(feed, **options)
    exported, expected = program.to_onnx(), oracle(model, feed)
    onnx.checker.check_model(exported, full_check=True)
    assert_same(oracle(exported, feed), expected, tolerance)
    again = jaxgraph.load(exported).compile(feed)
    assert_same(again.run(feed), expected, tolerance)
    ir.verify(again.graph)
    before, after = ({n.id: n.op_type for n in p.source_map().nodes()} for p in (program, again))
    assert before == after
    assert [str(node) for node in again.source_map().nodes() if node.fate == "unknown"] == []
    return exported, again


def nodes_of(model):
    nodes = list(model.graph.node)
    for node in nodes:
        nodes += [inner for each in node.attribute for inner in each.g.node]
    return nodes


def op_counts(model):
    return collections.Counter(node.op_type for node in nodes_of(model))


def exported_alike(model, feeds, tolerance=1e-5, **options):
    """The open export is valid, has the model's interface, and agrees with it on each feed."""
    exported = jaxgraph.load(model).to_onnx(**options)
    if all(each.type.tensor_type.HasField("shape") for each in model.graph.output):
        onnx.checker.check_model(exported, full_check=True)
    if "dims" not in options:
        assert exported.graph.input == model.graph.input
        assert exported.graph.output == model.graph.output
    original, optimized = (reference_session(x, trusts_names=False) for x in (model, exported))
    for feed in feeds:
        assert_same(optimized(feed), original(feed), tolerance)
    return exported
