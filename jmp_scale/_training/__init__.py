"""One config, and the whole training step built from it."""
