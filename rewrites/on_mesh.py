"""Holds back the rules that would mix an axis that is split over devices with another axis.

XLA would have to move the result between the devices in every run.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites import cpu_convolution, cpu_dots, dots
from jaxgraph.rewrites.pipeline import Pass, Pipeline
from jaxgraph.rewrites.rules import Declined, Outcome, Rule


def adapted(pipeline: Pipeline, split_of: dots.SplitOf) -> Pipeline:
    replacements = _replacements(split_of)

    def replaced(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
        return tuple(tuple(replacements.get(rule, rule) for rule in rules) for rules in passes)

    return Pipeline(replaced(pipeline.portable), replaced(pipeline.for_target))


@functools.lru_cache(maxsize=64)  # rules compare by identity, and are part of a program's key
def _replacements(split_of: dots.SplitOf) -> dict[Rule, Rule]:
    def for_whole_kernels(rule: Rule, b: Builder, root: Node) -> Outcome:
        kernel = root.inputs[1].constant
        if kernel is not None and split_of(kernel):
            return Declined("its kernel is split over devices")
        return rule.function(b, root)

    functions: dict[Rule, Any] = {
        rule: functools.partial(for_whole_kernels, rule)
        for rule in (cpu_convolution.winograd, cpu_convolution.small_conv_as_dot)
    }
    # It makes one axis of all the rows, and which of their axes are split is for XLA to say.
    functions[cpu_dots.stream_weight] = lambda b, **_: None
    for merge in dots.merge_dots, dots.merge_integer_dots:
        functions[merge] = functools.partial(merge.function, split_of=split_of)
    return {rule: dataclasses.replace(rule, function=each) for rule, each in functions.items()}
