"""GPUs that XLA can compile for without having one, and whether cuDNN's attention suits a GPU."""

from __future__ import annotations

import functools
import importlib
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgraph.errors import Error
from jaxgraph.ops.attention import cudnn_attention


@dataclass(frozen=True)
class GpuModel:
    description: str
    capability: str
    core_count: int
    fpus_per_core: int
    shared_memory_per_core: int
    memory_bandwidth: int
    l2_cache_size: int
    clock_rate_ghz: float
    device_memory_size: int

    @property
    def target_config(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        return f"""
            gpu_device_info {{
              threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_memory_per_core - 1024}
              shared_memory_per_core: {self.shared_memory_per_core}
              core_count: {self.core_count} fpus_per_core: {self.fpus_per_core}
              memory_bandwidth: {self.memory_bandwidth} l2_cache_size: {self.l2_cache_size}
              clock_rate_ghz: {self.clock_rate_ghz} device_memory_size: {self.device_memory_size}
              cuda_compute_capability {{ {self.capability} }}
              name: "{self.description}"
              thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
              driver_version: "13.0.0" runtime_version: "13.0.0"
              dnn_version: "9.10.0" cub_version: "3.1.2"
            }}
            platform_name: "CUDA" device_description_str: "{self.description}"
            dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}
        """


MODELS = {
    "h100": GpuModel(
        description="NVIDIA H100 80GB HBM3",
        capability="major: 9 feature_extension: ACCELERATED_FEATURES",
        core_count=132,
        fpus_per_core=128,
        shared_memory_per_core=233_472,
        memory_bandwidth=3_352_320_000_000,
        l2_cache_size=52_428_800,
        clock_rate_ghz=1.98,
        device_memory_size=84_942_979_072,
    ),
    "a100": GpuModel(
        description="NVIDIA A100-SXM4-80GB",
        capability="major: 8",
        core_count=108,
        fpus_per_core=64,
        shared_memory_per_core=167_936,
        memory_bandwidth=2_039_040_000_000,
        l2_cache_size=41_943_040,
        clock_rate_ghz=1.41,
        device_memory_size=85_050_916_864,
    ),
}


@functools.cache
def absent_devices(name: str, count: int) -> list[Any]:
    from jax.experimental import topologies

    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=MODELS[name].target_config,
        topology=f"1x1x{count}",
    )
    try:
        return describe().devices
    except NotImplementedError:
        _register_compiler(name)
        return describe().devices


def _register_compiler(name: str) -> None:
    """Loads the CUDA plugin, which JAX drops without a GPU unless told to use only the CPU."""
    from jax._src import config

    try:
        plugin = importlib.import_module("jax_plugins.xla_cuda13")
    except ImportError:
        raise Error(
            f"compiling for the target {name!r} needs XLA's CUDA compiler, but no GPU: "
            'pip install ".[cuda-compile]" in jaxgraph\'s checkout'
        ) from None
    with config.jax_platforms("cpu"):
        plugin.initialize()


# Without the GPU, newer versions of XLA must stop before cuDNN makes its plans, which needs the
# driver. The kernels are settled by then, but not their order. Older versions refuse these options.
_DEVICELESS = {
    "xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_AUTO",
    "xla_gpu_experimental_early_exit": "EARLY_EXIT_POINT_AFTER_CONFIG_ASSIGNMENT",
}
# XLA would merge the projections that `merge_dots` leaves apart, joining their weights on each run.
SEPARATE_DOTS = {"xla_gpu_dot_merger_threshold_mb": 0}


COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION"  # XLA's own


def one_graph() -> dict[str, Any]:
    """Makes a whole call one CUDA graph, with the convolutions, loops and short runs of kernels.

    Not every convolution can be captured, so the user's own XLA_FLAGS go first.
    """
    options = {
        "xla_gpu_enable_command_buffer": f"{COMMANDS},WHILE,CONVOLUTION",
        "xla_gpu_graph_min_graph_size": 1,
    }
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


class Support(NamedTuple):
    options: dict[str, Any]  # for XLA
    obstacle: str | None = None


@functools.cache
def attention_support(sharding: jax.sharding.Sharding, is_present: bool) -> Support:
    """Whether XLA compiles cuDNN's attention for this GPU, found by trying a small one."""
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
            return Support(options | SEPARATE_DOTS)
    return Support({}, f"XLA cannot compile cuDNN's kernel for this GPU: {failure}")
