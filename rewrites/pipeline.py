"""Which rules run for which target, and in what order."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.rewrites import (
    algebra,
    attention,
    batch_norm,
    bias_activation,
    cleanup,
    cpu_convolution,
    cpu_dots,
    cpu_memory,
    dots,
    gelu,
    gpu_attention,
    gpu_masks,
    group_norm,
    grouped_heads,
    layer_norm,
    layout,
    loops,
    no_ops,
    padding,
    precision,
    quantized,
    rms_norm,
    rotary,
    scales,
    shapes,
    silu,
    skip_layer_norm,
    slices,
    softmax,
    transposed_dots,
)
from jaxgraph.rewrites.rules import Rule

Pass = tuple[Rule, ...]

# These run in every pass, to tidy up after the others.
_CLEANUP: Pass = (
    cleanup.dead_code,
    no_ops.identity_op,
    no_ops.neutral_operand,
    cleanup.fold_constants,
    cleanup.common_subexpression,
    shapes.merge_reshapes,
    shapes.merge_transposes,
    shapes.transpose_as_reshape,
)

# Finds the ops that exporters spell out, before other rules blur their spelling.
_RECOGNITION: Pass = (
    batch_norm.batch_norm_into_conv,
    layer_norm.recognize_layer_norm,
    layer_norm.layer_norm_affine,
    layer_norm.norm_without_casts,
    rms_norm.recognize_rms_norm,
    rms_norm.rms_norm_scale,
    group_norm.group_norm_from_instance_norm,
    group_norm.group_norm_from_layer_norm,
    group_norm.group_norm_affine,
    gelu.recognize_gelu,
    gelu.recognize_quick_gelu,
    silu.recognize_silu,
    softmax.recognize_softmax,
    softmax.recognize_log_softmax,
    rotary.recognize_rotary,
    attention.recognize_attention,
    grouped_heads.group_attention_heads,
)

# Joins whole ops with the adds before them. It comes last, since other rules need those adds.
_JOINING: Pass = (
    skip_layer_norm.recognize_embed_layer_norm,
    skip_layer_norm.recognize_skip_layer_norm,
    bias_activation.recognize_bias_activation,
)

# Leaves less to do, on any target.
_ALGEBRA: Pass = (
    algebra.cancel_involution,
    algebra.idempotent_op,
    algebra.absorb_negation,
    algebra.divide_by_power_of_two,
    algebra.square_as_product,
    algebra.constant_condition,
    algebra.negated_condition,
    algebra.absorb_broadcast,
    algebra.merge_casts,
    slices.merge_slices,
    slices.slice_of_concat,
    slices.concat_of_split,
    slices.split_of_concat,
    slices.drop_empty_parts,
    padding.pad_into_window,
    scales.scale_after_product,
    scales.scale_before_product,
    scales.add_into_conv_bias,
    batch_norm.batch_norm_into_conv,
    dots.merge_dots,
    loops.hoist_invariants,
)

# These need a pass before `fold_dequantize`, which makes floats of the weights that they leave.
INTEGER_KERNELS: Pass = (
    quantized.cancel_quantization,
    quantized.integer_dot,
)
# On the CPU, gathering its patches and correcting its zero points cost more than it saves.
_GPU_INTEGER_KERNELS: Pass = (quantized.integer_conv,)

# Only in the last pass do an input's integer dots all have one operand and folded weights.
_INTEGER_MERGING: Pass = (cleanup.fold_constants, dots.merge_integer_dots)

# Every target wants these, but an exported graph is better without them.
_FOR_ANY_TARGET: Pass = (cleanup.fold_dequantize, transposed_dots.transpose_into_dot)

_LAYOUT: Pass = (layout.channels_last, layout.sink_transpose, layout.sink_transpose_along_axes)

# A rule stands here only for the platforms on which it wins.
_FOR_PLATFORM: dict[str, Pass] = {
    # cuDNN fuses a convolution's bias, residual and activation, which as a dot cost more kernels.
    "cpu": (cpu_convolution.pointwise_conv_as_dot,),
    "gpu": (layout.kernel_outputs_first,),
}

# These make ops that have no half-precision form.
_CPU_FLOAT32: Pass = (cpu_convolution.winograd, cpu_convolution.small_conv_as_dot)

# A pass before the convolutions become dots, which are faster as they are.
_CPU_DOTS: Pass = (cleanup.fold_constants, cleanup.fold_dequantize, cpu_dots.stream_weight)

# No other rule sees through what these make, so they come last.
_CPU_MEMORY: Pass = (cpu_memory.store_residual, cpu_memory.max_pool_by_taps)

# These follow half precision, and make ready for cuDNN's attention.
_GPU_MASKS: Pass = (gpu_masks.one_row_mask, gpu_masks.zero_attention_operands)

BUILT_IN: Pass = tuple(
    dict.fromkeys(
        itertools.chain(
            _CLEANUP,
            _RECOGNITION,
            _ALGEBRA,
            INTEGER_KERNELS,
            _GPU_INTEGER_KERNELS,
            _FOR_ANY_TARGET,
            _CPU_DOTS,
            _LAYOUT,
            _CPU_FLOAT32,
            *_FOR_PLATFORM.values(),
            precision.RULES,
            _GPU_MASKS,
            [gpu_attention.attention_to_cudnn],
            _INTEGER_MERGING,
            _JOINING,
            _CPU_MEMORY,
        )
    )
)


@dataclass(frozen=True)
class Pipeline:
    """After the `portable` passes a graph still has ONNX's layout, and suits any target."""

    portable: tuple[Pass, ...]
    for_target: tuple[Pass, ...]

    def __iter__(self) -> Iterator[Pass]:
        return iter((*self.portable, *self.for_target))

    def without(self, *unwanted: Rule) -> list[Pass]:
        names = {rule.name for rule in unwanted}
        return [tuple(rule for rule in rules if rule.name not in names) for rules in self]


def passes(
    platform: str,
    built_in: bool = True,
    disable: Collection[str] = (),
    own: Sequence[Rule] = (),
    half: precision.Policy | None = None,
    gpu: gpu_attention.Gpu | None = None,
) -> Pipeline:
    """The user's `own` rules join the first pass, ahead of ours."""
    for rule in own:
        if not isinstance(rule, Rule):
            raise Error(f"{rule!r} is not a rule: decorate it with jaxgraph.rewrites.rule")
    names = [rule.name for rule in (*BUILT_IN, *own)]
    for name in disable:
        if name not in names:
            raise Error(f"there is no rule {name!r} to disable.{did_you_mean(name, names)}")

    def enabled(*chosen: Pass) -> tuple[Pass, ...]:
        kept = (tuple(rule for rule in rules if rule.name not in disable) for rules in chosen)
        return tuple(filter(None, kept))

    # Half precision is no optimization, so it is there without the built-in rules too.
    to_half = precision.rules_for(half) if half else ()
    if not built_in:
        return Pipeline(enabled(tuple(own)), enabled(to_half))
    in_float32 = _CPU_FLOAT32 if platform == "cpu" and not half else ()
    library_calls = (gpu_attention.rule_for(gpu),) if gpu else ()
    return Pipeline(
        enabled((*own, *_CLEANUP, *_RECOGNITION), (*_CLEANUP, *_ALGEBRA)),
        enabled(
            (*INTEGER_KERNELS, *(_GPU_INTEGER_KERNELS if platform == "gpu" else ())),
            _CPU_DOTS if in_float32 else (),
            (*_CLEANUP, *_FOR_ANY_TARGET, *_LAYOUT, *in_float32, *_FOR_PLATFORM.get(platform, ())),
            to_half,
            (*_CLEANUP, *_GPU_MASKS) if platform == "gpu" else _CLEANUP if half else (),
            library_calls,
            (*_INTEGER_MERGING, *_JOINING, *(_CPU_MEMORY if platform == "cpu" else ())),
        ),
    )
