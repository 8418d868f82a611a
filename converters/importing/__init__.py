"""From a source graph to IR, for one input signature."""
