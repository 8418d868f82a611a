"""Finding out why a model is slow or wrong. Private."""
