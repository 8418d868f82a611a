"""The card, or the CPU that stands in for it, and how calls on it are timed and checked."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import timing

Call = Callable[[], Any]


class Device:
    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu
        self.name, self.target = ("cpu", "cpu") if on_cpu else ("cuda", "gpu")  # PyTorch's, ours
        torch.set_grad_enabled(False)
        if on_cpu:
            torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True

    def describe(self) -> str:
        name = "CPU, small networks" if self.on_cpu else torch.cuda.get_device_name()
        return f"{name}; JAX {jax.__version__}, PyTorch {torch.__version__}"

    def compile(self, network: torch.nn.Module, **inductor_options: Any) -> Call:
        """With CUDA graphs. The CPU only traces: compiling takes minutes and a C++ compiler."""
        torch.compiler.reset()
        options = {"triton.cudagraphs": True, **inductor_options}
        settings = {"backend": "eager"} if self.on_cpu else {"options": options}
        return torch.compile(network, fullgraph=True, dynamic=False, **settings)

    def synchronize(self) -> None:
        if not self.on_cpu:
            torch.cuda.synchronize()

    def release(self) -> None:
        """Hand the memory that PyTorch no longer uses back, for JAX."""
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def median(self, call: Call, warm_up: int, rounds: int) -> float:
        warm_up, rounds = (1, 1) if self.on_cpu else (warm_up, rounds)
        return statistics.median([timing.seconds(call) for _ in range(warm_up + rounds)][warm_up:])

    def copy_bandwidth(self) -> float:
        """The bytes a second, read plus written, of a copy far larger than the card's cache."""
        source = torch.ones(2**20 if self.on_cpu else 2**29, device=self.name)
        destination, copies = torch.empty_like(source), 10

        def copy() -> None:
            for _ in range(copies):
                destination.copy_(source)
            self.synchronize()

        return copies * 2 * source.nbytes / self.median(copy, 2, 5)


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def largest_error(actual: Sequence[Any], expected: Sequence[torch.Tensor]) -> float:
    errors = []
    for one, other in zip(actual, expected, strict=True):
        if not isinstance(one, torch.Tensor):
            one = torch.from_numpy(np.array(one)).to(other.device)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            raise ValueError(f"the output is {one.dtype} {list(one.shape)}")
        errors.append(float((one.float() - other.float()).norm() / other.float().norm()))
    return float(np.max(errors))  # unlike `max`, it keeps a NaN
