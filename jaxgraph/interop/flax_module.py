"""A model as a Flax module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxgraph.errors import Error
from jaxgraph.interop.jax_function import PureFunction
from jaxgraph.util.extras import import_extra

if TYPE_CHECKING:
    from flax import nnx
else:
    nnx = import_extra("flax.nnx", built_on="jax")


class OnnxModule(nnx.Module):
    """Made by `Model.to_flax`. `params` has an `nnx.Param` for each weight, by its ONNX name."""

    def __init__(self, function: PureFunction, params: Mapping[str, jax.Array]) -> None:
        self._function = function
        self.params = nnx.data({name: nnx.Param(array) for name, array in params.items()})

    def __call__(
        self,
        inputs: Mapping[str, Any],
        key: jax.Array | None = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> dict[str, Any]:
        """The outputs by name. Random ops draw from `key`, or from the `dropout` stream of `rngs`.

        As everywhere in Flax, the default stream stands in for one that `rngs` lacks.
        """
        if rngs is not None:
            if key is not None or not isinstance(rngs, nnx.Rngs):
                raise Error("give either key=jax.random.key(...) or rngs=nnx.Rngs(...)")
            if "dropout" not in rngs and "default" not in rngs:
                raise Error("rngs needs a default stream, or one named dropout")
            key = rngs.dropout()
        return self._function(self.weights(), inputs, key)

    def weights(self) -> dict[str, jax.Array]:
        """The current weights by ONNX name, as `jaxgraph.write_weights` takes them."""
        return {name: param[...] for name, param in self.params.items()}
