import onnx

import jaxgraph
from jaxgraph import ir
from tests.support import assert_same, oracle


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
