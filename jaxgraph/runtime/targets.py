"""Where a program is compiled for, and where it runs."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.runtime import gpu_models

_GPU_PLATFORMS = ("gpu", "cuda", "rocm")  # as versions of JAX spell it


def _platform_of(device: Any) -> str:
    return "gpu" if device.platform in _GPU_PLATFORMS else device.platform


@dataclass(frozen=True)
class Target:
    name: str
    device: Any
    can_run: bool = True

    @property
    def platform(self) -> str:
        return _platform_of(self.device)

    @functools.cached_property
    def sharding(self) -> jax.sharding.Sharding:
        mesh = Mesh(np.array([self.device]), ("device",))
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())

    @property
    def fused_attention(self) -> gpu_models.Support:
        return gpu_models.attention_support(self.sharding, self.can_run)


def resolve(name: str | None) -> Target:
    _check_name(name)
    default = _default_device()
    if name in gpu_models.MODELS:
        return Target(name, gpu_models.absent_devices(name, 1)[0], can_run=False)
    if name is None or name == _platform_of(default):
        return Target(_platform_of(default), default)
    for backend in _GPU_PLATFORMS if name == "gpu" else [name]:
        try:
            return Target(name, jax.local_devices(backend=backend)[0])
        except RuntimeError as error:
            if name == "cpu":
                raise Error(f"JAX has no CPU backend here: {error}") from None
    raise Error(
        'JAX sees no GPU. To run on one: pip install ".[cuda]" in jaxgraph\'s checkout. '
        'To compile for one without having it, use the target "h100" or "a100".'
    )


def resolve_mesh(name: str | None, mesh: Any) -> tuple[Target, Mesh]:
    """The mesh with devices, and a target for the first of them that this process has."""
    if not isinstance(mesh, Mesh | AbstractMesh) or mesh.empty:
        raise Error(f"the mesh must be a jax.sharding.Mesh with one axis or more, not {mesh!r}")
    if isinstance(mesh, AbstractMesh):
        if resolve(name).can_run:
            raise Error('an AbstractMesh has no devices: it needs the target "h100" or "a100"')
        devices = np.reshape(gpu_models.absent_devices(name, mesh.size), mesh.axis_sizes)
        return Target(str(name), devices.flat[0], can_run=False), Mesh(devices, mesh.axis_names)
    if not mesh.local_devices:
        raise Error("the mesh has none of this process's devices")
    platform = _platform_of(device := mesh.local_devices[0])
    if name not in (None, platform):
        _check_name(name)
        hint = " To compile only, give mesh.abstract_mesh." if name in gpu_models.MODELS else ""
        raise Error(f"the target is {name!r}, but the mesh has {platform} devices.{hint}")
    return Target(platform, device), mesh


def _check_name(name: str | None) -> None:
    names = ["cpu", "gpu", *gpu_models.MODELS]
    if name is not None and name not in names:
        choices = ", ".join(map(repr, names))
        raise Error(f"the target {name!r} is not one of {choices}.{did_you_mean(str(name), names)}")


def _default_device() -> Any:
    _start_jax()
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


@functools.cache
def _start_jax() -> None:
    # The compile-only extra has no cuDNN, which JAX reports with a traceback as it starts. On a
    # machine without a GPU that is no news.
    has_gpu = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")
    with contextlib.nullcontext() if has_gpu else _without_cuda_plugin_errors():
        jax.local_devices()


@contextlib.contextmanager
def _without_cuda_plugin_errors() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return "xla_cuda" not in record.getMessage()

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
