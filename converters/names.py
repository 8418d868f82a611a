"""Names as protobuf hands them over, made uniform."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

FunctionKey = tuple[str, str, str]  # domain, name, overload


def text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string field is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")


def domain_name(name: str) -> str:
    return "" if not name or name == "ai.onnx" else text(name)


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return domain_name(node.domain), node.op_type, node.overload
