"""Which rules run for which target, and in what order."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.dims import Dimensions, Pin
from jaxgraph.ir.graph import Graph
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Rule, RuleContext
from jaxgraph.rewrites.recognize import activations, attention, norms, rotary
from jaxgraph.rewrites.simplify import (
    algebra,
    cleanup,
    dots,
    lookups,
    loops,
    quantized,
    scales,
    shapes,
    slices,
)
from jaxgraph.rewrites.targets import (
    cpu,
    cpu_windows,
    decoding,
    gpu,
    layout,
    precision,
    small_weights,
    state,
    subnormals,
)

Rules = tuple[Rule, ...]


@dataclass(frozen=True)
class Condition:
    words: str  # for the catalogue
    holds: Callable[[RuleContext], bool]


_CPU = Condition("cpu", lambda c: c.platform == "cpu")
_GPU = Condition("gpu", lambda c: c.platform == "gpu")
_VNNI = Condition("VNNI", lambda c: c.processor.has_integer_dots)
_HALF = Condition("half precision", lambda c: c.precision in HALF_TYPES)
_NOT_HALF = Condition("no half precision", lambda c: c.precision not in HALF_TYPES)
_NOT_HIGHEST = Condition('not "highest"', lambda c: not c.is_faithful)
_NO_MESH = Condition("no mesh", lambda c: c.weight_split is None)
_TO_JAX = Condition("to_jax", lambda c: c.purpose == "to_jax")
_TO_ONNX = Condition("to_onnx", lambda c: c.purpose == "to_onnx")
_NOT_TO_JAX = Condition("not to_jax", lambda c: c.purpose != "to_jax")
_HELD = Condition("with_state", lambda c: bool(c.held))
_RUN = Condition("not to_jax or export", lambda c: c.purpose == "run")


class Only:
    """Rules that take part in a pass only where all of the conditions hold."""

    def __init__(self, conditions: Sequence[Condition], *rules: Rule) -> None:
        self.conditions, self.rules = conditions, rules


@dataclass(frozen=True)
class Pass:
    """Rules that are applied, the earlier ones first, until none fires."""

    name: str
    members: Sequence[Rule | Only]
    is_portable: bool = False  # the graph keeps ONNX's layout and suits any target, for `to_onnx`
    is_optional: bool = True  # `optimize=False` skips it

    def conditioned(self) -> Iterator[tuple[Rule, Sequence[Condition]]]:
        for member in self.members:
            group = member if isinstance(member, Only) else Only((), member)
            yield from ((rule, group.conditions) for rule in group.rules)


# These run in every pass, to tidy up after the others.
_CLEANUP: Rules = (
    cleanup.dead_code,
    cleanup.identity_op,
    cleanup.neutral_operand,
    cleanup.fold_constants,
    cleanup.common_subexpression,
    shapes.merge_reshapes,
    shapes.merge_transposes,
    shapes.transpose_as_reshape,
)

_RECOGNITION: Rules = (
    scales.batch_norm_into_conv,
    norms.recognize_layer_norm,
    norms.layer_norm_affine,
    norms.norm_without_casts,
    norms.recognize_rms_norm,
    norms.rms_norm_scale,
    norms.group_norm_from_instance_norm,
    norms.group_norm_from_layer_norm,
    norms.group_norm_affine,
    activations.recognize_gelu,
    activations.recognize_quick_gelu,
    activations.recognize_silu,
    activations.recognize_softmax,
    activations.recognize_log_softmax,
    rotary.recognize_rotary,
    attention.recognize_attention,
    attention.group_attention_heads,
)

_ALGEBRA: Rules = (
    algebra.cancel_involution,
    algebra.idempotent_op,
    algebra.absorb_negation,
    algebra.divide_by_power_of_two,
    algebra.square_as_product,
    algebra.constant_condition,
    algebra.negated_condition,
    algebra.absorb_broadcast,
    algebra.merge_casts,
    shapes.merge_slices,
    shapes.slice_of_concat,
    shapes.concat_of_split,
    shapes.split_of_concat,
    shapes.drop_empty_parts,
    shapes.pad_into_window,
    scales.scale_after_product,
    scales.scale_before_product,
    scales.add_into_conv_bias,
    scales.batch_norm_into_conv,
    dots.merge_dots,
    loops.hoist_invariants,
)

# A speed rule stands here only for the platforms on which it wins.
PASSES = (
    # First, before other rules blur the exporters' spelling.
    Pass("recognition", (*_CLEANUP, *_RECOGNITION), is_portable=True),
    Pass(
        "algebra",
        (
            *_CLEANUP,
            *_ALGEBRA,
            Only([_RUN], slices.slice_before_product),
            Only([_TO_ONNX], shapes.transposes_around_split),
        ),
        is_portable=True,
    ),
    # Before `fold_dequantize`, which makes floats of the weights that these leave.
    Pass(
        "integer kernels",
        (
            quantized.cancel_quantization,
            quantized.integer_dot,
            # On the CPU, gathering patches and correcting zero points cost more than they save.
            Only([_GPU], quantized.integer_conv),
            Only([_CPU, _VNNI], quantized.integer_pointwise_conv),
            Only([_RUN, _NO_MESH, _NOT_HIGHEST], small_weights.pack_weight, quantized.float8_dot),
        ),
    ),
    # Before convolutions become dots, which are faster as they are.
    Pass(
        "streaming",
        (
            Only([_CPU, _NOT_HALF], cleanup.fold_constants, cleanup.fold_dequantize),
            # It makes one axis of all rows, which a mesh may split, and `to_jax` would turn the
            # weight in every call.
            Only([_CPU, _NOT_HALF, _NO_MESH, _NOT_TO_JAX], cpu.stream_weight),
        ),
    ),
    Pass(
        "layout",
        (
            *_CLEANUP,
            cleanup.fold_dequantize,
            dots.transpose_into_dot,
            layout.channels_last,
            layout.sink_transpose,
            layout.sink_transpose_along_axes,
            Only([_CPU, _NOT_HALF, _NOT_HIGHEST], cpu_windows.winograd),
            Only([_CPU], cpu_windows.depthwise_conv_by_taps),
            Only([_CPU, _NOT_HALF], cpu_windows.small_conv_as_dot, cpu_windows.narrow_conv_by_taps),
            # cuDNN fuses a bias, a residual and an activation, which beside a dot cost kernels.
            Only([_CPU], cpu_windows.pointwise_conv_as_dot),
            # These make one axis of several, which a mesh may split.
            Only(
                [_CPU, _NOT_HALF, _NO_MESH],
                cpu_windows.patch_conv_as_dot,
                cpu_windows.volume_conv_by_planes,
            ),
            Only([_GPU], layout.kernel_outputs_first),
        ),
    ),
    Pass(
        "half precision",
        (
            Only([_HALF], precision.half_precision),
            Only([_GPU, _HALF], precision.select_in_half, precision.add_in_half),
        ),
        is_optional=False,
    ),
    Pass(
        "masks",
        (
            Only([_CPU, _HALF], *_CLEANUP),
            Only([_GPU], *_CLEANUP, gpu.one_row_mask, gpu.zero_attention_operands),
        ),
    ),
    # cuDNN's call has no forward derivative, and `jax.export` refuses it.
    Pass(
        "library calls",
        (
            Only(
                [_GPU, _RUN, _NOT_HIGHEST],
                gpu.attention_to_cudnn,
                gpu.zero_after_projection,
                gpu.select_in_projection,
            ),
        ),
    ),
    # Last, since other rules need the adds that these absorb, and none sees through their ops.
    Pass(
        "joining",
        (
            cleanup.fold_constants,
            dots.merge_integer_dots,
            norms.recognize_embed_layer_norm,
            norms.recognize_skip_layer_norm,
            activations.recognize_bias_activation,
            Only([_CPU], cpu.guard_attention_result),
            Only(
                [_CPU],
                cpu.store_residual,
                cpu_windows.max_pool_by_taps,
                cpu_windows.average_pool_by_taps,
                cpu_windows.store_taps,
            ),
            # Compiling cuDNN's attention without a GPU stops before XLA has removed barriers.
            Only([_GPU, _NOT_HALF, _RUN], lookups.store_embedding_sum),
            Only([_GPU, _NO_MESH, _RUN], lookups.merge_maxima),
        ),
    ),
    # Once the dots are merged, and have their final type.
    Pass(
        "slabs",
        (
            Only(
                [_CPU, _RUN, _NO_MESH],
                small_weights.weight_in_slabs,
                small_weights.float16_dot_in_float32,
                cpu.sum_bytes_as_floats,
                cpu.store_costly_result,
                quantized.round_in_float,
                cpu.store_few_scores,
                cpu.stack_grouped_queries,
            ),
        ),
    ),
    Pass(
        "matrix layout",
        (Only([_GPU, _RUN, _NO_MESH], layout.align_weight, layout.integer_weight_outputs_first),),
    ),
    Pass(
        "decoding",
        (
            Only([_HELD], state.append_in_place),
            Only(
                [_GPU, _HELD],
                state.hold_as_attention_reads,
                decoding.weight_outputs_first,
                decoding.store_residual_stream,
            ),
        ),
    ),
    # It takes apart the norms by which the pass before finds the residual stream.
    Pass(
        "row products",
        (
            Only(
                [_GPU, _RUN, _NO_MESH, _NOT_HIGHEST],
                decoding.row_product,
                decoding.codes_in_row_product,
                decoding.one_code_for_each_thread,
            ),
        ),
    ),
    # Last, so that no other rule meets these forms.
    Pass(
        "range and digits",
        (
            Only([_GPU], precision.angles_without_tf32),
            subnormals.lift_subnormals,
            subnormals.compare_with_subnormal,
        ),
        is_optional=False,
    ),
    # Integers have no NaN for a bad index to read, and only `run` raises.
    Pass("lookups", (lookups.poison_bad_rows,), is_optional=False),
    Pass("reverse mode", (Only([_TO_JAX], loops.bound_loop),), is_optional=False),
)

# These win on some devices and lose on others, so the tuner tries each program without them.
TUNABLE: Rules = (
    cpu.stream_weight,
    cpu_windows.small_conv_as_dot,
    cpu_windows.winograd,
    cpu_windows.narrow_conv_by_taps,
    quantized.integer_pointwise_conv,
    small_weights.weight_in_slabs,
    gpu.attention_to_cudnn,
    decoding.row_product,
    decoding.one_code_for_each_thread,
    decoding.codes_in_row_product,
    dots.merge_dots,
)

BUILT_IN: Rules = tuple(dict.fromkeys(rule for each in PASSES for rule, _ in each.conditioned()))


@dataclass(frozen=True)
class Selection:
    """The user's choice of rules. Their `own` join the first pass, ahead of ours."""

    built_in: bool = True
    disable: tuple[str, ...] = ()
    own: Rules = ()

    def __post_init__(self) -> None:
        for rule in self.own:
            if not isinstance(rule, Rule):
                raise Error(f"{rule!r} is not a rule: decorate it with jaxgraph.rewrites.rule")
        for name in self.disable:
            if name not in (names := [rule.name for rule in (*BUILT_IN, *self.own)]):
                raise Error(f"there is no rule {name!r} to disable.{did_you_mean(name, names)}")

    def passes(self, context: RuleContext) -> Iterator[Rules]:
        for each in PASSES:
            rules = list(self.own if each is PASSES[0] else ())
            is_wanted = self.built_in or not each.is_optional
            if is_wanted and (each.is_portable or context.purpose != "to_onnx"):
                rules += [
                    x for x, needs in each.conditioned() if all(c.holds(context) for c in needs)
                ]
            if enabled := tuple(rule for rule in rules if rule.name not in self.disable):
                yield enabled


ALL_RULES = Selection()


def optimize(
    graph: Graph, context: RuleContext, rules: Selection = ALL_RULES, stop_after: int | None = None
) -> None:
    driver.apply(graph, rules.passes(context), context, stop_after)


def recognize(graph: Graph, context: RuleContext, rules: Selection, dimensions: Dimensions) -> None:
    """The first pass, ahead of the padding, whose masks would hide attention and the norms.

    The user's own rules must come before ours and see plain sizes, so with them it is left out.
    """
    if rules.built_in and not rules.own:
        with dimensions.structurally():
            dimensions.cause = Pin("", "a rule needs it as a fixed number")
            driver.apply(
                graph,
                [[x for x in (*_CLEANUP, *_RECOGNITION) if x.name not in rules.disable]],
                context,
            )


class Entry(NamedTuple):
    name: str
    first_pass: str
    applies: str
    exactness: str
    summary: str


def catalogue() -> list[Entry]:
    """The built-in rules, described for people."""
    entries = []
    for rule in BUILT_IN:
        uses = [(p.name, needs) for p in PASSES for each, needs in p.conditioned() if each is rule]
        name, needs = min(uses, key=lambda use: len(use[1]))
        applies = ", ".join(each.words for each in needs) or "always"
        summary = " ".join((inspect.getdoc(rule.function) or "").split("\n\n")[0].split())
        entries.append(
            Entry(rule.name, name, applies, "exact" if rule.exact else "rounding", summary)
        )
    return entries
