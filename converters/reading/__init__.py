"""From a file to a source graph."""
