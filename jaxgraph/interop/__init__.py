"""A model as something else: a JAX function, a Flax module, a `jax.export` or ONNX file."""
