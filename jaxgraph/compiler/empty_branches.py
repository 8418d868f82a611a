"""What it means for a state that a branch of an If returns an empty constant.

As a rule the state is emptied, as in a flush. But optimum's merged decoders have a *placeholder*:
the first step's branch computes the encoder's keys, and the cached branch reads them and returns
`float[0, heads, 1, size]` in their place, for "unchanged".
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxgraph.converters.reading.source import SourceGraph, SourceNode, walk, with_subgraphs
from jaxgraph.ops.axes import Shape


class EmptyBranches:
    """`state` has the output that feeds each input of the state."""

    def __init__(self, graph: SourceGraph, state: Mapping[str, str | None]) -> None:
        self._graph, self._state = graph, state
        self._producers = {name: x for x in walk(graph.nodes) for name in x.outputs if name}
        self._constants = {k: x for g in with_subgraphs(graph) for k, x in g.constants.items()}

    def shapes(self, output: str | None) -> frozenset[Shape]:
        """Those of the empty constants that the output can be."""
        shapes, pending = set[Shape](), [output] if output else []
        while pending:
            node = self._producers.get(name := pending.pop())
            constant = self._constants.get(name)
            if node and node.op_type == "Constant":
                constant = node.attrs.get("value")
            if isinstance(array := getattr(constant, "array", constant), np.ndarray):
                shapes.update([] if array.size else [array.shape])
            elif node and node.op_type == "Identity":
                pending += node.inputs
            else:
                pending += [result for _, result in self._branches(name)]
        return frozenset(shapes)

    def placeholders(self, input: str, output: str | None) -> frozenset[Shape]:
        """The branch reads the state, the other makes it afresh, and it is a batch of none."""
        branches = list(self._branches(output))
        return frozenset(
            shape
            for (branch, result), (_, other) in zip(branches, branches[::-1], strict=True)
            for shape in self.shapes(result)
            if self._has_empty_batch(input, shape)
            and self._depends(branch.outputs, input)
            and not self._depends([other], input)
        )

    def _branches(self, name: str | None) -> Iterator[tuple[SourceGraph, str]]:
        """If an If computes the tensor, each branch with what it returns for it."""
        node: SourceNode | None = self._producers.get(name or "")
        for branch in node.subgraphs if node and node.op_type == "If" else ():
            assert node is not None
            pairs = zip(node.outputs, branch.outputs, strict=False)
            yield from ((branch, result) for output, result in pairs if output == name)

    def _depends(self, names: Iterable[str], input: str) -> bool:
        seen, pending = set[str](), list(names)
        while pending and input not in seen:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += self._producers[name].reads if name in self._producers else ()
        return input in seen

    def _has_empty_batch(self, input: str, shape: Shape) -> bool:
        """Whether the constant is empty on the state's batch axis, and not on its length."""
        shapes = {name: declared.shape or () for name, declared in self._graph.inputs.items()}
        dims = shapes[input] or (None,) * len(shape)
        if len(dims) != len(shape) or any(
            isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=True)
        ):
            return True  # the input could not take it
        open_axes = [axis for axis, dim in enumerate(dims) if not isinstance(dim, int)]
        if [axis for axis in open_axes if not shape[axis]] != open_axes[:1] or not open_axes:
            return False
        name = dims[open_axes[0]]
        if name and not any(name in x for k, x in shapes.items() if k not in self._state):
            return False
        # A state's only open axis is its length, unless a cache that goes on has it as a batch.
        caches = (shapes[k] for k, x in self._state.items() if x and not self.shapes(x))
        return len(open_axes) > 1 or any(
            x[:1] == (name,) and not all(isinstance(dim, int) for dim in x[1:]) for x in caches
        )
