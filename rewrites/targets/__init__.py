"""Rules that choose a layout, a precision or a kernel for the target."""
