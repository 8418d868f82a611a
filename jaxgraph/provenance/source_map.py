"""The nodes of each kernel and the fate of each node."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.provenance import map_file
from jaxgraph.provenance.records import FATES, Explanation, Explanations, Kernel, Kernels, StageMap
from jaxgraph.util import atomic
from jaxgraph.util.display import Tabular

__all__ = ["FATES", "Explanation", "Explanations", "Kernel", "Kernels", "SourceMap"]


@dataclass(frozen=True, repr=False)
class SourceMap(Tabular):
    """Links ONNX nodes and XLA's kernels. Reading one needs neither the model nor the device."""

    target: str
    jax_version: str
    _nodes: Mapping[str, Explanation]
    _stages: tuple[StageMap, ...]
    _model_files: atomic.ModelFiles = field(default_factory=atomic.ModelFiles, compare=False)

    def kernels(self, pattern: str | None = None) -> Kernels:
        """All kernels in XLA's order, or those whose name, or one of whose nodes, fits a glob."""
        kernels = Kernels(kernel for stage in self._stages for kernel in stage.kernels)
        if pattern is None:
            return kernels
        names, ids = self._find(pattern)
        names |= {name for id in ids for name in self._nodes[id].kernels}
        return Kernels(kernel for kernel in kernels if kernel.name in names)

    def nodes(self, pattern: str | None = None) -> Explanations:
        """All nodes in the model's order, or those whose id or whose kernel fits a glob."""
        if pattern is None:
            return Explanations(self._nodes.values())
        names, ids = self._find(pattern)
        ids |= {id for name in names for id in self._kernels[name].nodes}
        return Explanations(node for node in self._nodes.values() if node.id in ids)

    def explain(self, node_id: str) -> Explanation:
        """What became of one ONNX node. For a glob or a kernel's name, use `nodes`."""
        if not isinstance(node_id, str):
            raise Error(f"a node's id is a string, not {node_id!r}")
        if node_id in self._nodes:
            return self._nodes[node_id]
        if names := self._kernels_called(node_id):
            kernels = (f"{x!r} is a kernel, with the nodes {self._kernels[x].nodes}" for x in names)
            raise Error("; ".join(kernels))
        raise Error(f"there is no node {node_id!r}.{did_you_mean(node_id, self._nodes)}")

    @functools.cached_property
    def _kernels(self) -> dict[str, Kernel]:
        return {kernel.name: kernel for kernel in self.kernels()}

    def _kernels_called(self, name: str) -> list[str]:
        """By their own name, by the one in their stage's HLO, or by a GPU's launch name."""
        name = name.removeprefix("%")
        local = {each: each.rpartition("/")[2] for each in self._kernels}
        exact = [each for each, own in local.items() if name in (each, own)]
        return exact or [each for each, own in local.items() if re.sub(r"[.-]", "_", own) == name]

    def _find(self, pattern: str) -> tuple[set[str], set[str]]:
        """Kernel names and node ids. A name that exists is never read as a glob."""
        if not isinstance(pattern, str):
            raise Error(f"the pattern must be a string, not {pattern!r}")
        bare = pattern.removeprefix("%")
        if pattern in self._nodes:
            return set(), {pattern}
        if bare in self._kernels:
            return {bare}, set()
        if called := self._kernels_called(bare):
            return set(called), set()
        names, ids = _matching(self._kernels, bare), _matching(self._nodes, pattern)
        if not names and not ids:
            hint = did_you_mean(pattern, [*self._nodes, *self._kernels])
            raise Error(f"no node or kernel matches {pattern!r}.{hint}")
        return names, ids

    def save(self, path: atomic.PathLike) -> None:
        """Write it as JSON, which every later release can read. It holds no weights."""
        self._model_files.spare(path)
        map_file.write(path, self.target, self.jax_version, self._nodes, self._stages)

    @classmethod
    def load(cls, path: atomic.PathLike) -> SourceMap:
        """Read a file that `save` wrote."""
        return cls(*map_file.read(path))

    def __repr__(self) -> str:
        return (
            f"<SourceMap of {len(self._nodes)} nodes in {len(self._kernels)} {self.target} kernels>"
        )


def _matching(names: Iterable[str], pattern: str) -> set[str]:
    return {name for name in names if fnmatch.fnmatchcase(name, pattern)}
