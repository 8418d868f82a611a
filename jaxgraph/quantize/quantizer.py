"""`Model.quantize`: checks the request, and takes a model through all steps."""

from __future__ import annotations

import contextlib
import math
import numbers
import tempfile
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np

from jaxgraph.compiler import examples
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import checked_names
from jaxgraph.converters.reading.source import walk, with_subgraphs
from jaxgraph.converters.reading.tensors import opset_versions
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.interop.open_export import OpenExport
from jaxgraph.ir.constants import Constant
from jaxgraph.model import Model
from jaxgraph.quantize.calibration import loaded
from jaxgraph.quantize.plan import Plan, make_plans
from jaxgraph.quantize.records import Quantization, QuantizedNode
from jaxgraph.quantize.rewriting import quantized
from jaxgraph.quantize.samples import Calibration, Samples
from jaxgraph.quantize.search import Judge, Search
from jaxgraph.quantize.sites import Weight, constants_of, find_weights
from jaxgraph.rewrites.targets.precision import is_named, require_matches

_WEIGHTS, _ACTIVATIONS = ("int8", "int4", "float8"), ("int8", "float8")
_BY_CHANNEL_OPSET, _SMALL_TYPES_OPSET = 13, 21
_QUANTIZED_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "Bnb4", "QGemm")
_NO_WEIGHT = (
    "it has no constant float weight of 32 elements or more that is a Conv's kernel, "
    "a Gather's table, or a matrix on the right of a MatMul or a Gemm"
)
_FEW_CONVOLUTIONS = 0.1  # of the weights, as in a transformer's stem


def quantize(
    compiler: Compiler,
    weights: str,
    activations: str | None,
    calibration: Calibration | None,
    max_error: float | None,
    keep_float: Iterable[str],
) -> tuple[Compiler, Quantization]:
    patterns = checked_names(keep_float, "keep_float")
    _check(compiler, weights, activations, max_error, calibration is not None, patterns)
    with contextlib.ExitStack() as stack:
        spools = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        samples = unseen = None
        if calibration is not None:
            samples = Samples.of(calibration, compiler.interface, next(spools))
            samples, unseen = (samples, None) if max_error is None else samples.split()
        base = OpenExport(compiler, {}, None, _opset(compiler, weights, activations), {}).write()
        constants, in_float = constants_of(base), loaded(base, compiler)
        found = find_weights(base, constants)
        chosen = _chosen(compiler, found, patterns)
        if activations and samples is None:
            _require_few_convolutions(chosen)
        types = [weights, "int8"] if unseen and weights == "int4" else [weights]
        plans = make_plans(base, in_float, constants, chosen, types, activations, samples)
        plan, error = plans[0], None
        if unseen and max_error is not None:
            judge = Judge(in_float.for_model(in_float.source), unseen, next(spools))
            plan, error = Search(base, in_float, constants, judge, max_error).run(plans)
        feed = samples and next(iter(samples))[1]
    written = quantized(base, constants, plan)
    result = loaded(written, compiler)

    def compiled() -> object:
        inputs = feed or examples.complete(result.interface, {})[0]
        return Model(result).compile(inputs)._runner

    nodes = tuple(_rows(found, plan, weights))
    return result, Quantization(nodes, base.nbytes, written.nbytes, error, compiled)


def _check(
    compiler: Compiler,
    weights: str,
    activations: str | None,
    max_error: float | None,
    has_data: bool,
    patterns: tuple[str, ...],
) -> None:
    for role, given, choices in (
        ("weights", weights, _WEIGHTS),
        ("activations", activations, (None, *_ACTIVATIONS)),
    ):
        if not (isinstance(given, str | None) and given in choices):
            near = did_you_mean(str(given), list(filter(None, choices)))
            raise Error(
                f"{role} must be one of {', '.join(map(repr, choices))}, not {given!r}.{near}"
            )
    if max_error is not None:
        is_number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
        if not (is_number and 0 < max_error < math.inf):
            raise Error(f"max_error must be a positive number, not {max_error!r}")
        if not has_data:
            raise Error("max_error needs calibration data to measure the error on")
    calls = (x for x in compiler.source.calls.values() if x.domain in ("", "com.microsoft"))
    nodes = [*walk(compiler.source.graph.nodes), *calls]  # a local function may have any name
    if node := next((x for x in nodes if any(op in x.op_type for op in _QUANTIZED_OPS)), None):
        raise Error(f"the model is already quantized: it has the {node}")
    require_matches(patterns, compiler.source.origins(), "keep_float")


def _opset(compiler: Compiler, weights: str, activations: str | None) -> int:
    """The model's own, unless the types need a newer one."""
    graphs = with_subgraphs(compiler.source.graph)
    constants = (x for each in graphs for x in each.constants.values() if isinstance(x, Constant))
    dtypes = {each.type.dtype.name for each in constants}
    is_plain = {weights, activations or "int8"} == {"int8"} and not dtypes & {"float16", "bfloat16"}
    own = opset_versions(compiler.source.header.opset_import).get("", 0)
    return max(own, _BY_CHANNEL_OPSET if is_plain else _SMALL_TYPES_OPSET)


def _chosen(compiler: Compiler, weights: list[Weight], patterns: tuple[str, ...]) -> list[Weight]:
    origins = compiler.source.origins()
    for weight in weights:
        if is_named([id for site in weight.sites for id in site.ids], origins, patterns):
            weight.obstacle = "keep_float"
        elif not np.isfinite(weight.matrix).all():
            weight.obstacle = "its weight is not finite"
        elif np.abs(weight.matrix).max() > jnp.finfo(weight.matrix.dtype).max / 2:
            weight.obstacle = "its weight could overflow when rounded"
    if not (chosen := [weight for weight in weights if not weight.obstacle]):
        reasons = ", ".join(dict.fromkeys(each.obstacle for each in weights))
        raise Error(f"the model has nothing to quantize: {reasons or _NO_WEIGHT}")
    return chosen


def _require_few_convolutions(weights: list[Weight]) -> None:
    sizes = [(each.kind, each.matrix.size) for each in weights if each.kind != "table"]
    if sum(n for kind, n in sizes if kind == "conv") > _FEW_CONVOLUTIONS * sum(n for _, n in sizes):
        raise Error(
            "the activations of a convolutional network need calibration data for their scales"
        )


def _rows(weights: list[Weight], plan: Plan, wanted: str) -> Iterator[QuantizedNode]:
    for weight in weights:
        codes, wide = plan.codes.get(weight), weight.matrix.dtype.name
        sizes = weight.stored_bytes, codes.nbytes if codes else weight.stored_bytes
        for site in weight.sites:
            activations = codes and plan.activations_of(weight, site.kind, site.data)
            notes = [codes.method if codes else weight.obstacle or "max_error"]
            if codes and codes.type != wanted:
                notes.append(
                    "max_error" if weight.kind == "product" else f"a {weight.kind} has no {wanted}"
                )
            if activations:
                notes.append("static scale" if site.kind == "conv" else "scale by row")
            if site is not weight.sites[0]:
                notes, sizes = [*notes, f"tied to {weight.sites[0].name}"], (0, 0)
            yield QuantizedNode(
                site.name if site.name in site.ids else next(iter(site.ids), site.name),
                site.node.op_type,
                codes.type if codes else wide,
                "" if site.kind == "table" else activations or wide,
                ", ".join(notes),
                codes.error if codes else None,
                *sizes,
            )
