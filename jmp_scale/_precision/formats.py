"""The floating-point formats, and whether an accelerator has them."""

import dataclasses
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class NumberFormat:
    """What `number_format` returns: the limits of a floating-point format.

    Attributes:
      name: The dtype's name, such as `"bfloat16"`.
      dtype: The JAX scalar type.
      bytes: The size of one value in bytes.
      max: The largest finite value.
      min_normal: The smallest positive value that has full precision.
      min_subnormal: The smallest positive value.
      mantissa_bits: The number of bits that are stored for the fraction.
      eps: The gap between 1 and the next value.
      reduced: Whether the format is narrower than float32.
    """

    name: str
    dtype: type
    bytes: int
    max: float
    min_normal: float
    min_subnormal: float
    mantissa_bits: int
    eps: float
    reduced: bool


def _describe(dtype: type) -> NumberFormat:
    info = ml_dtypes.finfo(np.dtype(dtype))
    return NumberFormat(
        name=np.dtype(dtype).name,
        dtype=dtype,
        bytes=info.bits // 8,
        max=float(info.max),
        min_normal=float(info.smallest_normal),
        min_subnormal=float(info.smallest_subnormal),
        mantissa_bits=info.nmant,
        eps=float(info.eps),
        reduced=info.bits < 32,
    )


# The first spelling is the one that `str(policy)` uses, as in jmp.
SPELLINGS = {
    "float64": ("f64",),
    "float32": ("full", "f32"),
    "float16": ("f16",),
    "bfloat16": ("bf16",),
    "float8_e4m3fn": ("e4m3", "e4m3fn", "f8", "float8"),
    "float8_e5m2": ("e5m2",),
}
FORMATS = {name: _describe(getattr(jnp, name)) for name in SPELLINGS}
_BY_SPELLING = {s: FORMATS[name] for name, others in SPELLINGS.items() for s in (name, *others)}


def half_dtype() -> DTypeLike:
    """Returns bfloat16 on a TPU and float16 elsewhere, as jmp's function of this name does.

    It does not ask whether a GPU has bfloat16. The policy `"mixed"` does.

    Examples:
      On a CPU or a GPU:

      >>> import jmp_scale as jms
      >>> jms.half_dtype()
      <class 'jax.numpy.float16'>
    """
    return jnp.bfloat16 if jax.default_backend() == "tpu" else jnp.float16


def number_format(dtype: DTypeLike) -> NumberFormat:
    """Describes the range and the precision of a floating-point format.

    Args:
      dtype: A dtype, its name, or a short name such as `"bf16"`, `"e4m3"` or `"half"`.

    Returns:
      The format's limits.

    Raises:
      ValueError: If `dtype` is not float64, float32, float16, bfloat16, float8_e4m3fn or
        float8_e5m2.

    Examples:
      Float16 has the smaller range, and bfloat16 the coarser steps:

      >>> import jmp_scale as jms
      >>> for name in ("float16", "bfloat16"):
      ...     limits = jms.number_format(name)
      ...     print(f"{name}: up to {limits.max:.3g}, eps {limits.eps:.2g}")
      float16: up to 6.55e+04, eps 0.00098
      bfloat16: up to 3.39e+38, eps 0.0078
    """
    if isinstance(dtype, str) and dtype == "half":
        dtype = half_dtype()
    try:
        if dtype is not None:  # NumPy reads None as float64.
            return _BY_SPELLING[dtype if isinstance(dtype, str) else np.dtype(dtype).name]
    except (KeyError, TypeError):
        pass
    raise ValueError(f"Unknown dtype {dtype!r}. Use one of: half, {', '.join(_BY_SPELLING)}.")


# The first NVIDIA compute capability with matrix units for each format.
_FIRST_CUDA = {"float16": 7.0, "int8": 7.5, "bfloat16": 8.0, "float8": 8.9}
_FIRST_CUDA |= {"mxfp8": 10.0, "nvfp4": 10.0}
_BLOCK_SCALED = ("mxfp8", "nvfp4")  # The only kernel that we call for these is NVIDIA's.
# AMD's chips with units for the standard float8 types. The MI300, gfx942, has the fnuz ones only.
_AMD_FLOAT8 = r"gfx(95\w|1[2-9]\d\d)"


def is_emulated(name: str, device: jax.Device) -> bool:
    """Whether `device` is an accelerator known to lack matrix units for a format or a recipe."""
    unit = name.partition("_")[0]
    if device.platform == "gpu":
        capability = str(getattr(device, "compute_capability", ""))
        if re.fullmatch(r"\d+\.\d+", capability):
            return float(capability) < _FIRST_CUDA.get(unit, 0.0)
        if unit == "float8" and capability.startswith("gfx"):
            return not re.match(_AMD_FLOAT8, capability)
        return unit in _BLOCK_SCALED
    if device.platform == "tpu":
        generation = re.search(r"\d+", device.device_kind)
        if generation and unit == "float8":
            return int(generation.group()) < 7
        if generation and unit == "int8":
            return int(generation.group()) not in (5, 6)
        return unit in ("float16", "float64", *_BLOCK_SCALED)
    return False


@functools.cache
def warn_if_emulated(name: str) -> None:
    """Warns once for each format. Called on first use, as it starts JAX's backend."""
    device = jax.local_devices()[0]
    if is_emulated(name, device):
        better = "float16" if is_emulated("bfloat16", device) else "bfloat16"
        advice = "float32" if is_emulated(better, device) else f"mixed_{better}"
        warnings.warn(
            f"{device.device_kind} has no native {name} matmul, so it is emulated and gains no "
            f"speed. Use get_policy({advice!r}).",
            stacklevel=4,
        )
