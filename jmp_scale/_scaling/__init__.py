"""Loss scales, the guarded optax transformation and its statistics."""
