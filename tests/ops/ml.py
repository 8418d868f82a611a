"""Nodes of `ai.onnx.ml`, and random forests for them."""

import collections

import numpy as np
from onnx import helper

from tests.support import agree, one_node

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Thresholds and features are drawn from the same few numbers, so that they often tie.
EDGES = np.float32([-np.inf, -1.5, -1e-45, -0.0, 0, 1e-45, 3e-45, 1, 1.0000001, 2, np.inf, np.nan])


def ml_node(op_type, *inputs, version=3, **attributes):
    outputs = 2 if op_type.endswith("Classifier") else 1
    model, feed = one_node(op_type, *inputs, domain=ML, outputs=outputs, **attributes)
    model.opset_import[1].version = version
    return model, feed


def check_ml(op_type, *inputs, terms=None, **attributes):
    return agree(*ml_node(op_type, *inputs, **attributes), terms=terms, strict=True)


def together(nodes):
    """One model of nodes that read the same input, which takes one compilation."""
    (model, feed), *others = nodes
    for i, (other, _) in enumerate(others):
        (node,) = other.graph.node
        node.name, node.output[:] = f"node{i}", [f"{name}.{i}" for name in node.output]
        model.graph.node.append(node)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
    return model, feed


def features(rows=200, dtype=np.float32):
    return np.random.default_rng(0).choice(EDGES, (rows, 4)).astype(dtype)


def forest(prefix, sizes, weigh, modes=MODES):
    """Attributes for trees with so many branches. `weigh(rng, tree)` gives a leaf's weights."""
    rng, lists = np.random.default_rng(sizes), collections.defaultdict(list)
    for tree, size in enumerate(sizes):
        leaves, children = [0], {}
        for i in range(size):
            children[leaves.pop(rng.integers(len(leaves)))] = 2 * i + 1, 2 * i + 2
            leaves += [2 * i + 1, 2 * i + 2]
        for id in range(2 * size + 1):
            node = {
                "treeids": tree,
                "nodeids": id,
                "modes": "LEAF" if id in leaves else str(rng.choice(modes)),
                "featureids": int(rng.integers(4)),
                "values": float(rng.choice(EDGES)),
                "truenodeids": children.get(id, (0, 0))[0],
                "falsenodeids": children.get(id, (0, 0))[1],
                "missing_value_tracks_true": int(rng.integers(2)),
            }
            for name, value in node.items():
                lists[f"nodes_{name}"].append(value)
            for target, weight in weigh(rng, tree).items() if id in leaves else ():
                entry = {"treeids": tree, "nodeids": id, "ids": target, "weights": float(weight)}
                for name, value in entry.items():
                    lists[f"{prefix}_{name}"].append(value)
    return dict(lists)
