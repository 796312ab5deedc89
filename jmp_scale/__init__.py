"""Mixed-precision training for JAX, Flax and optax."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so reading a log does not wait for JAX.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
# A star import leaves out the subpackages, as ours would replace the user's own `flax`.
__all__ = [name for name in _names if name not in ("dynamics", "flax", "tuning")]
