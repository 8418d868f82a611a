"""What the tuner may change: each is faster on some devices, and slower on others."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from jaxgraph.compiler.options import Options
from jaxgraph.rewrites.pipeline import TUNABLE
from jaxgraph.runtime.gpu_models import COMMANDS, SEPARATE_DOTS
from jaxgraph.util.processor import Processor


@dataclass(frozen=True)
class Alternative:
    name: str
    without: str | None = None  # a rule
    xla: tuple[tuple[str, Any], ...] = ()
    needs: str | None = None  # an op
    cpu: tuple[tuple[str, Any], ...] = ()  # of a `Processor`

    def changes(self, fired: Collection[str], ops: Collection[str]) -> bool:
        """Whether it bears on a program with these ops, in which these rules have fired."""
        return self.without in (None, *fired) and self.needs in (None, *ops)

    def applied(self, options: Options) -> Options:
        disabled = (*options.rules.disable, *filter(None, [self.without]))
        rules = dataclasses.replace(options.rules, disable=disabled)
        cpu = dataclasses.replace(options.cpu, **dict(self.cpu))
        return dataclasses.replace(options, rules=rules, xla=options.xla + self.xla, cpu=cpu)


def _xla(name: str, needs: str | None = None, **options: Any) -> Alternative:
    return Alternative(name, xla=tuple(options.items()), needs=needs)


_OF_XLA = {
    "cpu": (
        _xla("with 512-bit vectors", xla_cpu_prefer_vector_width=512),
        _xla("with Eigen's dots", xla_cpu_experimental_ynn_fusion_type=""),
    ),
    "gpu": (
        _xla("without CUDA graphs", xla_gpu_enable_command_buffer=""),
        _xla(
            "with convolutions outside the CUDA graph",
            "conv",
            xla_gpu_enable_command_buffer=COMMANDS,
        ),
        _xla(
            "with a CUDA graph's kernels side by side",
            xla_gpu_command_buffer_scheduling_mode="CONCURRENT",
        ),
        _xla(
            "with cuBLASLt for Triton's dots",
            xla_gpu_enable_triton_gemm=False,
            xla_gpu_enable_cublaslt=True,
        ),
    ),
}


def _of_other_processors(own: Processor) -> Iterator[Alternative]:
    if own.least_streamed:
        yield Alternative(
            "with small models streamed", needs="matmul", cpu=(("least_streamed", 0),)
        )
    for size in 8, 16:
        if own.vectors != (size,):
            name = f"with rows padded to {size}"
            yield Alternative(name, needs="streamed_matmul", cpu=(("vectors", (size,)),))


def alternatives(options: Options) -> list[Alternative]:
    platform = options.target.platform

    def without(rule: str) -> Alternative:
        merges = platform == "gpu" and rule == "merge_dots"  # as XLA would in its place
        return Alternative(f"without {rule}", rule, tuple(SEPARATE_DOTS.items()) if merges else ())

    rules = (without(rule.name) for rule in TUNABLE)
    others = _of_other_processors(options.cpu) if platform == "cpu" else ()
    return [*rules, *others, *_OF_XLA.get(platform, ())]
