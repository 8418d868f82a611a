"""ONNX's standard backend interface. Both the module and its `Backend` class serve as one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from jaxgraph.compiler.driver import Compiler
from jaxgraph.errors import Error
from jaxgraph.model import Model
from jaxgraph.runtime import targets

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CUDA": "gpu"}


class _Prepared(base.BackendRep):
    def __init__(self, compiler: Compiler, options: dict[str, Any]) -> None:
        self._compiler, self._model, self._options = compiler, Model(compiler), options

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or in the order of the inputs that have no initializer."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            interface = self._compiler.interface
            names = list(
                interface.declared if len(values) > len(interface.required) else interface.required
            )
            if len(values) > len(names):
                raise Error(f"the model takes {len(names)} inputs, not {len(values)}")
            inputs = dict(zip(names, values, strict=False))
        outputs = self._model.run(inputs, **self._options, **kwargs)
        order = self._compiler.source.graph.outputs
        return base.namedtupledict("Outputs", order)(*(outputs[name] for name in order))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """The keywords are those of `Model.compile`, and `limits`."""
        if not cls.supports_device(device):
            raise Error(f"the device {device!r} is not available")
        # ONNX's test runner passes its tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        loaded = Compiler(model, limits=options.pop("limits", None))
        return _Prepared(loaded, {"target": _TARGETS[device.removesuffix(":0")], **options})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        if len(inputs) != len(names):
            raise Error(f"the node takes {len(names)} inputs, not {len(inputs)}")
        feed = dict(zip(names, map(np.asarray, inputs), strict=True))
        untyped = onnx.helper.make_empty_tensor_value_info
        outputs = list(map(untyped, filter(None, node.output)))
        graph = onnx.helper.make_graph([node], "node", list(map(untyped, feed)), outputs)
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.prepare(model, device, **kwargs).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            return targets.resolve(_TARGETS[device.removesuffix(":0")]).can_run
        except (KeyError, Error):
            return False


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
