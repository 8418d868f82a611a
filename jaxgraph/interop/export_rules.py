"""The rules as they run for a file with open sizes: each fires only where the file gains by it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxgraph.converters.export.open_import import SMALL_GROWTH
from jaxgraph.converters.export.registry import Target, sizes_as_named, sizes_as_written, spelling
from jaxgraph.ir.constants import Constant, Initializer, Recipe
from jaxgraph.ir.facts import Undecided
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import recipes_for
from jaxgraph.ops.open_shapes import has_dims
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.engine.rules import Declined, Outcome, Rule, RuleContext
from jaxgraph.rewrites.pipeline import Selection
from jaxgraph.rewrites.recognize import attention, norms, rotary
from jaxgraph.rewrites.simplify import algebra, cleanup, dots, scales, shapes

FUSED = ("attention", "gelu", "layer_norm", "quick_gelu", "rms_norm", "rotary", "silu")
_FUSED_ONNX = frozenset(
    (
        *("Attention", "MultiHeadAttention", "RotaryEmbedding"),
        *("FastGelu", "Gelu", "QuickGelu", "LayerNormalization", "RMSNormalization"),
    )
)
# They save no node, or they hide a pattern that runtimes have one kernel for.
_LEFT_OUT = (
    algebra.divide_by_power_of_two,
    algebra.square_as_product,
    dots.merge_dots,
    norms.group_norm_affine,
    norms.group_norm_from_instance_norm,
    norms.group_norm_from_layer_norm,
    scales.scale_before_product,
)
_BY_NAME = (attention.recognize_attention, attention.group_attention_heads, rotary.recognize_rotary)
_RESHAPING = (shapes.merge_reshapes, shapes.transpose_as_reshape, shapes.transposes_around_split)
TIDYING = (
    cleanup.identity_op,
    cleanup.fold_constants,
    cleanup.common_subexpression,
    shapes.merge_reshapes,
    shapes.merge_transposes,
)


class Weights:
    """Which weights cannot be changed without a copy, over all graphs of a model."""

    def __init__(self, graph: Graph) -> None:
        constants, readers = dict[Value, Constant](), collections.Counter[Constant]()
        for node in graph.walk():
            operands = [constants[value] for value in node.inputs if value in constants]
            if node.is_constant:
                constants[node.output] = node.attrs["value"]
            elif len(operands) == len(node.inputs) and OPS[node.op].fold and not has_dims(node):
                constants.update(zip(node.outputs, recipes_for(node, operands), strict=True))
            else:
                readers.update(operands)
        readers.update(constants[value] for value in graph.outputs if value in constants)
        folded, users = collections.Counter[Constant](), collections.Counter[Constant]()
        for constant, count in readers.items():
            weights = _large_weights(constant)
            for weight in weights:
                share = weight.type.nbytes / sum(each.type.nbytes for each in weights)
                folded[weight] += int(constant.type.nbytes * share)
                users[weight] += count
        self._unfoldable = {x for x, size in folded.items() if size > x.type.nbytes + SMALL_GROWTH}
        self._shared = {weight for weight, count in users.items() if count > 1}

    def __contains__(self, constant: object) -> bool:
        """Whether several nodes read it, in any form."""
        return isinstance(constant, Constant) and not self._shared.isdisjoint(
            _large_weights(constant)
        )

    def can_fold(self, constant: Constant) -> bool:
        return self._unfoldable.isdisjoint(_large_weights(constant))


def _large_weights(constant: Constant) -> set[Constant]:
    seen, pending = set[Constant](), [constant]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += each.operands if isinstance(each, Recipe) else ()
    return {
        each for each in seen if isinstance(each, Initializer) and each.type.nbytes > SMALL_GROWTH
    }


class ExportRules:
    def __init__(self, target: Target, weights: Weights) -> None:
        self._target, self._weights = target, weights
        self.lacks_fused_ops = False  # whether a pattern was found that the opset has no op for

    def passes(self, selection: Selection, context: RuleContext) -> Iterator[list[Rule]]:
        for rules in selection.passes(context):
            kept = (rule for rule in rules if rule not in _LEFT_OUT)
            yield [self.guarded(rule, rule in selection.own) for rule in kept]

    def guarded(self, rule: Rule, is_users: bool = False) -> Rule:
        """It declines where it would have to know a size, or where ONNX is better off without."""

        def function(b: Builder, **arguments: Any) -> Outcome:
            root = arguments["root"] if "root" in rule.parameters else arguments.pop("root")
            try:
                with (sizes_as_named if rule in _BY_NAME else sizes_as_written)(b.graph):
                    outcome = rule.function(b, **arguments)
                    if outcome is None or isinstance(outcome, Declined):
                        return outcome
                    if not (is_users or _has_types(root, outcome)):
                        return Declined("its result is not known to have the same shape")
                reason = None if is_users else self._objection(rule, root, b, arguments)
            except Undecided as question:
                reason = f"it depends on {question}"
            if reason is None and rule in _BY_NAME:
                _take_type(root, outcome, b)
            return outcome if reason is None else Declined(reason)

        parameters = tuple(dict.fromkeys([*rule.parameters, "root"]))
        return dataclasses.replace(rule, function=function, parameters=parameters)

    def _objection(
        self, rule: Rule, root: Node, b: Builder, named: Mapping[str, Any]
    ) -> str | None:
        if rule is shapes.merge_reshapes and _is_mask_for_all_heads(root):
            return "runtimes know an attention by the two Unsqueezes of its mask"
        if rule is shapes.transpose_as_reshape and not _is_beside_reshape(root):
            return "it saves no node"
        if (
            rule is scales.scale_after_product
            and named["product"].op == "matmul"
            and root.output.rank > 2
        ):
            return "runtimes know an attention by the factor of its queries"
        nodes = list(b.fresh)
        for constant in (node.attrs["value"] for node in nodes if node.is_constant):
            if rule is not cleanup.fold_constants:
                if isinstance(constant, Recipe) and constant in self._weights:
                    return "the weight is shared, and would be copied"
            elif not self._weights.can_fold(constant) or _grows(root):
                return "the file would grow"
        for node in (node for node in nodes if not node.is_constant):
            if any(x.constant in self._weights for x in node.inputs) and all(
                x.constant for x in node.inputs
            ):
                return "the weight is shared, and would be copied"
            if (ops := spelling(node, self._target)) is None:
                return f"opset {self._target.opset} cannot say it"
            # ONNX Runtime fuses a norm by itself, and has a faster op for one after a sum.
            is_left_to_runtime = self._target.runtime and node.op.endswith("_norm")
            if node.op in FUSED and _FUSED_ONNX.isdisjoint(ops) and not is_left_to_runtime:
                self.lacks_fused_ops = True
                return f"opset {self._target.opset} has no op for it"
            needs_sizes = rule in _RESHAPING and "sizes" in ops
            if needs_sizes and "sizes" not in (spelling(root, self._target) or ()):
                return "it would need shape arithmetic"
        return None


def _has_types(root: Node, outcome: Outcome) -> bool:
    """Two kept nodes, for one, may be equal and yet have different variables for their sizes."""
    if isinstance(outcome, Mapping):
        return all(old.type == new.type for old, new in outcome.items())
    values = [outcome] if isinstance(outcome, Value) else outcome
    return [value.type for value in values] == [value.type for value in root.outputs]  # type: ignore[union-attr]


def _take_type(root: Node, result: Any, b: Builder) -> None:
    """The users keep the expressions that they have for sizes that are equal only by name."""
    if result.producer in b.fresh:
        result.type = root.output.type


def _grows(node: Node) -> bool:
    before, after = (sum(x.type.nbytes for x in side) for side in (node.inputs, node.outputs))
    return after > before + SMALL_GROWTH


def _is_beside_reshape(node: Node) -> bool:
    before, after = node.inputs[0], node.output
    neighbours = [before.producer] * (len(before.uses) == 1) + [*after.users] * (
        len(after.uses) == 1
    )
    return any(each is not None and each.op == "reshape" for each in neighbours)


def _is_mask_for_all_heads(last: Node) -> bool:
    """Whether it is the second step from an input [batch, keys] to [batch, 1, 1, keys]."""
    first = made_by(last.inputs[0], "reshape")
    is_input = first is not None and first.inputs[0].producer is None and first.inputs[0].rank == 2
    is_inverted = any(
        user.op in ("broadcast", "cast", "sub") or "call" in user.attrs
        for user in last.output.users
    )
    fits = last.inputs[0].rank == 3 and last.output.shape[1:-1] == (1, 1)
    return is_input and is_inverted and fits
