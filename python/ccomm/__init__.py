"""ccomm: channels for GPU communication kernels, and the collectives that are built on them."""
