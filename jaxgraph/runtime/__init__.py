"""From IR to a compiled executable on a device. Private."""
