"""Finds out whether cuDNN's fused attention compiles for a device, by compiling a small one."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgraph.ops.cudnn import cudnn_attention

# Without the GPU, newer versions of XLA must stop before cuDNN makes its plans, which needs the
# driver. The kernels are settled by then, but not their order. Older versions refuse these options.
_DEVICELESS = {
    "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO",
    "xla_gpu_experimental_early_exit": "EARLY_EXIT_POINT_AFTER_CONFIG_ASSIGNMENT",
}


class Support(NamedTuple):
    options: dict[str, Any]  # for XLA
    obstacle: str | None = None


@functools.cache
def attention_support(sharding: jax.sharding.Sharding, is_present: bool) -> Support:
    x = jax.ShapeDtypeStruct((1, 2, 64, 64), jnp.bfloat16, sharding=sharding)
    call = functools.partial(cudnn_attention, scale=1.0)
    try:
        lowered = jax.jit(call).lower(x, x, x, x)
    except (RuntimeError, SystemError):  # which of them depends on JAX's version
        return Support({}, "cuDNN is not installed: it comes with the cuda extra")
    for options in [{}] if is_present else [_DEVICELESS, {}]:
        try:
            lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            failure = str(error).partition("\n")[0]
        else:
            return Support(options)
    return Support({}, f"XLA cannot compile cuDNN's kernel for this GPU: {failure}")
