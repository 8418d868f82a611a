"""A pad, into the convolution or pool that follows it."""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.reduction import lowest
from jaxgraph.rewrites.bounds import is_crowded
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import made_by


@rule(Op(("conv", "max_pool", "average_pool", "sum_pool")), exact=False)
def pad_into_window(b: Builder, root: Node) -> Outcome:
    """conv(pad(x)) -> conv(x) with wider pads, and so for a pool, if their fills agree."""
    pad = made_by(root.inputs[0], "pad")
    if pad is None or is_crowded(root) or not pad.inputs[0].type.size:
        return None
    x, added = pad.inputs[0], list(pad.attrs["pads"])
    channel, batch = added.pop(-1 if root.attrs["channels_last"] else 1), added.pop(0)
    if any((*batch, *channel)):
        return Declined("the batch or the channels are padded")
    if pad.attrs["mode"] != "constant" or not _has_same_effect(root, x, _fill(pad)):
        return Declined(f"{root.op} pads with another value")
    attrs = {**root.attrs, "pads": np.add(root.attrs["pads"], added)}
    if root.op != "conv" and (attrs["pads"].max(1) >= attrs["window"]).any():
        return Declined("a window would hold nothing but padding")
    if root.op == "max_pool" and set(attrs["dilations"]) != {1}:
        return Declined("a window with gaps could hold nothing but padding")
    if root.op == "average_pool":
        if root.attrs["counted_pads"] != root.attrs["pads"]:
            return Declined("the pool does not count its own padding")
        attrs["counted_pads"] = attrs["pads"]
    return b.emit(root.op, x, *root.inputs[1:], **attrs)


def _fill(pad: Node) -> np.ndarray | None:
    return pad.inputs[1].literal if len(pad.inputs) > 1 else np.zeros((), pad.output.dtype)


def _has_same_effect(windowed: Node, x: Value, fill: np.ndarray | None) -> bool:
    if fill is None:
        return False
    if windowed.op != "max_pool":
        return bool(fill == 0)
    # A zero never wins against a relu's result.
    return bool(fill == lowest(x.dtype) or (fill == 0 and made_by(x, "relu") is not None))
