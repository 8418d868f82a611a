"""Writes a plan into the float model, as standard QuantizeLinear and DequantizeLinear nodes.

    weights only      MatMul(x, DQ(codes))
    by row            peak = ReduceMax(Abs(x));  MatMul(DQ(Q(x / peak)), DQ(codes)) * peak
    static            DQ(Q(Relu(Conv(DQ(Q(x)), DQ(codes), DQ(bias)))))
    a table           DQ(Gather(codes, ids)) * Gather(scales, ids)

The activations' Q and DQ always have one scale, which is the form that runtimes have kernels for.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper

from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.reading.tensors import opset_versions
from jaxgraph.quantize import solvers
from jaxgraph.quantize.codes import Codes
from jaxgraph.quantize.editing import Editor
from jaxgraph.quantize.plan import Plan
from jaxgraph.quantize.sites import Site, Weight, attributes
from jaxgraph.quantize.static import Grid, static_tensors

_BY_ROW = {
    "int8": (np.array(1 / 127, np.float32), np.array(128, np.uint8)),
    "float8": (np.array(1 / solvers.LARGEST_FLOAT8, np.float32), np.zeros((), solvers.FLOAT8)),
}
_LEAST_PEAK = 1e-30


def quantized(base: WrittenModel, constants: Mapping[str, np.ndarray], plan: Plan) -> WrittenModel:
    writer = _Writer(base, constants, plan)
    sites = {site.name: (site, weight) for weight in plan.codes for site in weight.sites}
    if plan.activations == "int8" and plan.grids:
        found = static_tensors(base.model.graph, plan.codes)
        writer.results = {name: plan.grids[like] for name, like in found.items() if like}

    def visit(node: onnx.NodeProto) -> None:
        results = list(node.output)
        if grid := writer.results.get(results[0]):
            node.output[0] = writer.e.tensor(f"{results[0]}_float")
        if node.name in sites:
            site, weight = sites[node.name]
            writer.write(site, weight, plan.codes[weight], node.output[0], node.name)
        else:
            writer.e.keep(node)
        if grid:
            writer.rounded(node.output[0], grid.scale, grid.zero, results[0])

    return writer.e.rewrite(visit)


def switchable(
    base: WrittenModel, constants: Mapping[str, np.ndarray], narrow: Plan, wide: Plan
) -> tuple[WrittenModel, str]:
    """With a further input, by whose flags each weight follows the one plan or the other."""
    writer = _Writer(base, constants, narrow)
    e, numbered = writer.e, enumerate(narrow.codes)
    sites = {site.name: (site, weight, i) for i, weight in numbered for site in weight.sites}
    flags = e.tensor("is_narrow")
    e.model.graph.input.append(
        helper.make_tensor_value_info(flags, onnx.TensorProto.BOOL, [len(narrow.codes)])
    )

    def visit(node: onnx.NodeProto) -> None:
        if node.name not in sites:
            return e.keep(node)
        (site, weight, index), result = sites[node.name], node.output[0]
        choices = [e.tensor(result), e.tensor(result)]
        for plan, choice in zip((narrow, wide), choices, strict=True):
            if weight in plan.codes:
                writer.write(site, weight, plan.codes[weight], choice)
            else:
                node.output[0] = choice
                e.keep(node)
        e.add("Where", e.add("Gather", flags, np.array(index)), *choices, output=result)

    return e.rewrite(visit), flags


class _Writer:
    def __init__(self, base: WrittenModel, constants: Mapping[str, np.ndarray], plan: Plan) -> None:
        self.e, self._constants, self._plan = Editor(base), constants, plan
        self._opset = opset_versions(base.model.opset_import)[""]
        self.results: dict[str, Grid] = {}  # the tensors that are quantized where they are made

    def write(self, site: Site, weight: Weight, codes: Codes, output: str, name: str = "") -> None:
        activations = self._plan.activations_of(weight, site.kind, site.data)
        if site.kind == "table":
            self._lookup(site, weight, codes, output, name)
        elif site.kind == "conv":
            self._conv(site, weight, codes, output, name, bool(activations))
        else:
            self._product(site, weight, codes, output, name, activations)

    def rounded(
        self, x: str, scale: np.ndarray | np.float32, zero: np.ndarray, output: str = ""
    ) -> str:
        parameters = np.asarray(scale), zero
        codes = self.e.add("QuantizeLinear", x, *parameters)
        return self.e.add("DequantizeLinear", codes, *parameters, output=output)

    def _stored(self, weight: Weight, codes: Codes) -> list[str]:
        """Its codes, scales and zero points. A product's matrix is stored as MatMul reads it."""

        def laid_out(array: np.ndarray) -> np.ndarray:
            if codes.type == "int4" and array.dtype == np.uint8:
                array = array.astype(jnp.uint4)
            if weight.kind == "product":
                return np.ascontiguousarray(array.T)
            return array.reshape(weight.shape) if array.ndim > 1 else array

        parts = {"codes": codes.codes, "scales": codes.scales}
        if codes.zeros is not None:
            parts["zeros"] = codes.zeros
        elif weight.kind == "conv":  # which QLinearConv needs
            parts["zeros"] = np.zeros(len(codes.scales), codes.codes.dtype)
        return [
            self.e.constant(f"{weight.name}_{part}", lambda x=array: laid_out(x), codes)  # type: ignore[misc]
            for part, array in parts.items()
        ]

    def _dequantized(self, weight: Weight, codes: Codes) -> str:
        attrs: dict[str, Any] = {"axis": int(weight.kind == "product")}
        if codes.type == "int4":
            attrs = {"axis": 0, "block_size": solvers.BLOCK}
        return self.e.add("DequantizeLinear", *self._stored(weight, codes), **attrs)

    def _lookup(self, site: Site, weight: Weight, codes: Codes, output: str, name: str) -> None:
        e, (table, scales) = self.e, self._stored(weight, codes)
        rows = e.add("Gather", table, site.data, name=name)
        steps = e.add("Cast", rows, to=helper.np_dtype_to_tensor_dtype(codes.scales.dtype))
        own = e.add("Unsqueeze", e.add("Gather", scales, site.data), np.array([-1]))
        e.add("Mul", steps, own, output=output)

    def _product(
        self,
        site: Site,
        weight: Weight,
        codes: Codes,
        output: str,
        name: str,
        activations: str | None,
    ) -> None:
        e, x, attrs = self.e, site.data, attributes(site.node)
        dtype, after = weight.matrix.dtype, list[tuple[str, str | np.ndarray]]()
        matrix = self._dequantized(weight, codes)
        if site.is_turned != (weight.kind != "product"):
            matrix = e.add("Transpose", matrix, perm=[1, 0])
        if site.turns_data:
            x = e.once((x, "turned"), lambda: e.add("Transpose", site.data, perm=[1, 0]))
        if activations:
            x, peak = self._by_row(x, codes, activations)
            after.append(("Mul", peak))
        if (alpha := attrs.get("alpha", 1)) != 1:
            after.append(("Mul", np.array(alpha, dtype)))
        if (bias := site.bias) and (beta := attrs.get("beta", 1)):
            after.append(("Add", bias if beta == 1 else e.add("Mul", bias, np.array(beta, dtype))))
        y = e.add("MatMul", x, matrix, output="" if after else output, name=name)
        for remaining, (op_type, operand) in enumerate(after, 1 - len(after)):
            y = e.add(op_type, y, operand, output="" if remaining else output)

    def _by_row(self, x: str, codes: Codes, type: str) -> tuple[str, str]:
        """The rounded rows, each over its peak, and those peaks."""
        e, smoothing = self.e, codes.smoothing
        key = x, id(smoothing), codes.least_peak
        if smoothing is not None:
            factors = e.constant(f"{x}_smoothing", lambda: 1 / smoothing, key)
            x = e.once((*key, "smoothed"), lambda: e.add("Mul", key[0], factors))

        def peaks() -> str:
            sizes = e.add("Abs", x) if codes.least_peak is None else x
            least = np.array(codes.least_peak or _LEAST_PEAK, np.float32)
            if self._opset >= 18:
                return e.add("Max", e.add("ReduceMax", sizes, np.array([-1])), least)
            return e.add("Max", e.add("ReduceMax", sizes, axes=[-1]), least)

        peak = e.once((*key, "peak"), peaks)
        return e.once(key, lambda: self.rounded(e.add("Div", x, peak), *_BY_ROW[type])), peak

    def _conv(
        self, site: Site, weight: Weight, codes: Codes, output: str, name: str, is_static: bool
    ) -> None:
        e, (x, _, *bias) = self.e, site.node.input
        if is_static:
            grid = self.results.get(x) or self._plan.grids[x]
            if x not in self.results:
                x = e.once(x, lambda: self._rounded_input(site.data, grid))
            is_constant = all(each in self._constants for each in filter(None, bias))
            if is_constant and codes.type == self._plan.activations == "int8":
                bias = [self._integer_bias(site, weight, codes, grid)]
        kernel = self._dequantized(weight, codes)
        e.add("Conv", x, kernel, *bias, output=output, name=name, **attributes(site.node))

    def _rounded_input(self, x: str, grid: Grid) -> str:
        if grid.zero.dtype != solvers.FLOAT8:
            return self.rounded(x, grid.scale, grid.zero)
        # ONNX Runtime drops a Relu that a QuantizeLinear to float8 reads, so a division parts them.
        e, scale = self.e, np.asarray(grid.scale)
        codes = e.add("QuantizeLinear", e.add("Div", x, scale), np.ones((), np.float32), grid.zero)
        return e.add("DequantizeLinear", codes, scale, grid.zero)

    def _integer_bias(self, site: Site, weight: Weight, codes: Codes, grid: Grid) -> str:
        """Less the shift that the rounded kernel would give the mean of each channel."""
        filters, channels, *_ = weight.shape
        groups = attributes(site.node).get("group", 1)
        errors = (codes.dequantized() - weight.matrix).reshape(
            groups, filters // groups, channels, -1
        )
        means = np.broadcast_to(self._plan.grids[site.data].means, groups * channels)
        shift = np.einsum("gfct,gc->gf", errors, means.reshape(groups, channels)).ravel()
        bias = self._constants.get(site.bias, 0) - shift.astype(np.float64)
        scales = codes.scales * grid.scale
        steps = np.clip(np.rint(bias / scales), -(2**31), 2**31 - 1).astype(np.int32)
        return self.e.add("DequantizeLinear", steps, scales, axis=0)
