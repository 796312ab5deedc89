"""Which format holds the parameters, the computation and the outputs."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jmp_scale._common.frames import is_users
from jmp_scale._common.settings import as_names
from jmp_scale._precision.casts import cast_floating
from jmp_scale._precision.formats import (
    SPELLINGS,
    NumberFormat,
    is_emulated,
    number_format,
    warn_if_emulated,
)
from jmp_scale._precision.recipes import NAMED

T = TypeVar("T")
_SCALED = "per_matmul_scale"


def _warn_if_crossed(params: NumberFormat, compute: NumberFormat) -> None:
    """Of two formats of one size, one has more range and the other more digits."""
    if params.bytes != compute.bytes or params == compute:
        return
    short, coarse = sorted((params, compute), key=lambda described: described.max)
    files = (frame.filename for frame in inspect.stack(0))
    # A dataclass's __init__ is compiled from a string.
    ours = itertools.takewhile(lambda file: file == "<string>" or not is_users(file), files)
    warnings.warn(
        f"param_dtype {params.name} with compute_dtype {compute.name} loses the range of "
        f"{coarse.name} (values end at {short.max:g}) and the digits of {short.name} "
        f"({coarse.mantissa_bits} of its {short.mantissa_bits} mantissa bits are left), and saves "
        "no memory. Use one format for both, or float32 parameters.",
        stacklevel=1 + len(list(ours)),
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes of parameters, computation and outputs.

    Most policies come from `get_policy`, by name. A policy is hashable and can be passed to a
    jitted function. Its casts touch floating-point arrays only. A cast to float8 clips finite
    values that are too large, instead of making them infinite.

    Attributes:
      param_dtype: The dtype in which parameters are stored.
      compute_dtype: The dtype of the computation; under `autocast`, of matmul operands.
      output_dtype: The dtype of results.
      exempt: Glob patterns, such as `"LayerNorm_*"`, for the paths of leaves that are never cast.
      recipe: An 8- or 4-bit format with its scaling, for `autocast` to use in layers:
        `"float8_rowwise"`, `"int8"`, `"mxfp8"` or `"nvfp4"`. `compute_dtype` is then bfloat16,
        which serves the other matmuls and `cast_to_compute`. Giving such a name as
        `compute_dtype` sets both.
      per_matmul_scale: Whether `autocast` scales each matmul, as if it had been passed
        `per_matmul_scale=True`. The policy's own casts never scale.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> policy = jms.Policy("float32", "bfloat16", "float32", exempt="norm")
      >>> cast = policy.cast_to_compute({"dense": jnp.ones(2), "norm": jnp.ones(2)})
      >>> cast["dense"].dtype.name, cast["norm"].dtype.name
      ('bfloat16', 'float32')
    """

    param_dtype: Any
    compute_dtype: Any
    output_dtype: Any
    exempt: Sequence[str] = ()
    recipe: str | None = None
    per_matmul_scale: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.compute_dtype, str) and self.compute_dtype in NAMED:
            vars(self).update(recipe=self.compute_dtype, compute_dtype="bfloat16")
        for field in ("param_dtype", "compute_dtype", "output_dtype"):
            try:
                object.__setattr__(self, field, number_format(getattr(self, field)).dtype)
            except ValueError as error:
                more = f" Or name a recipe: {', '.join(NAMED)}." if field == "compute_dtype" else ""
                raise ValueError(f"{field}: {error}{more}") from None
        object.__setattr__(self, "exempt", as_names(self.exempt, "exempt"))
        if self.recipe and (self.recipe not in NAMED or self.compute_dtype != jnp.bfloat16):
            raise ValueError(
                f"recipe must be None, or one of {NAMED} with compute_dtype bfloat16, got "
                f"{self.recipe!r} with {number_format(self.compute_dtype).name}."
            )
        if not isinstance(self.per_matmul_scale, bool):
            raise TypeError(
                f"per_matmul_scale must be True or False, got {self.per_matmul_scale!r}."
            )
        _warn_if_crossed(number_format(self.param_dtype), number_format(self.compute_dtype))

    def cast_to_param(self, x: T) -> T:
        """Casts a pytree to the parameter dtype."""
        return cast_floating(x, self.param_dtype, self.exempt)

    def cast_to_compute(self, x: T) -> T:
        """Casts a pytree to the compute dtype."""
        warn_if_emulated(number_format(self.compute_dtype).name)
        return cast_floating(x, self.compute_dtype, self.exempt)

    def cast_to_output(self, x: T) -> T:
        """Casts a pytree to the output dtype."""
        return cast_floating(x, self.output_dtype, self.exempt)

    def with_output_dtype(self, output_dtype: Any) -> "Policy":
        """Returns a copy with another output dtype."""
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        dtypes = (self.param_dtype, self.compute_dtype, self.output_dtype)
        params, compute, output = (SPELLINGS[number_format(d).name][0] for d in dtypes)
        scaled = f",{_SCALED}" if self.per_matmul_scale else ""
        return f"p={params},c={self.recipe or compute},o={output}{scaled}"


def format_of(policy: Policy) -> str:
    """The name of the format in which `autocast` runs the policy's layers."""
    return policy.recipe or number_format(policy.compute_dtype).name


MIXED = tuple(f"mixed_{name}" for name in ("float16", "bfloat16", "float8", *NAMED))
_KEYS = {"p": "p", "params": "p", "c": "c", "compute": "c", "o": "o", "output": "o"}


def _for_attached_device(exempt: str | Sequence[str]) -> Policy:
    """bfloat16 has float32's range. float16 does not, so each of its matmuls gets a scale."""
    if is_emulated("bfloat16", jax.local_devices()[0]):
        return Policy("float32", "float16", "float32", exempt, per_matmul_scale=True)
    return Policy("float32", "bfloat16", "float32", exempt)


def get_policy(policy_name: str, *, exempt: str | Sequence[str] = ()) -> Policy:
    """Builds a policy from its name.

    `"mixed"` is the usual choice. It keeps parameters and outputs in float32, and picks the 16-bit
    format for the attached device: bfloat16, or float16 with per-matmul scaling on an NVIDIA GPU
    older than Ampere. Under `autocast`, neither needs a loss scale. Asking for it starts JAX's
    backend, so call `jax.distributed.initialize` first.

    Args:
      policy_name: `"mixed"`, or one of three other kinds of name. `"mixed_float16"`,
        `"mixed_bfloat16"`, `"mixed_float8"`, `"mixed_float8_rowwise"`, `"mixed_int8"`,
        `"mixed_mxfp8"` and `"mixed_nvfp4"` compute in that format, with float32 parameters and
        outputs. A dtype, such as `"float32"`, is used for all three. A list of parts, such as
        `"params=float32,compute=float16,output=float32"` or `"p=f32,c=f16"`, sets each one. In a
        list, parameters default to float32, compute to the parameters' dtype, and output to
        compute's. The part `"per_matmul_scale"` turns that on.
      exempt: Glob patterns for the paths of leaves that are never cast.

    Examples:
      >>> import jmp_scale as jms
      >>> print(jms.get_policy("mixed_bfloat16"))
      p=full,c=bf16,o=full
      >>> jms.get_policy("mixed").compute_dtype.dtype.itemsize
      2
    """
    if not isinstance(policy_name, str):
        raise TypeError(f"policy_name must be a string, as 'mixed', got {policy_name!r}.")
    if policy_name == "mixed":
        return _for_attached_device(exempt)
    if policy_name in MIXED:
        return Policy("float32", policy_name.removeprefix("mixed_"), "float32", exempt)
    if "=" not in policy_name:
        try:
            dtype = number_format(policy_name).dtype
        except ValueError as error:
            raise ValueError(f"{error} Or name a policy: mixed, {', '.join(MIXED)}.") from None
        return Policy(dtype, dtype, dtype, exempt)
    parts, given = {}, [part.strip() for part in policy_name.split(",")]
    for part in (part for part in given if part != _SCALED):
        key, _, value = (text.strip() for text in part.partition("="))
        if key not in _KEYS:
            raise ValueError(
                f"Unknown key {key!r} in {policy_name!r}. Use 'params', 'compute' or 'output'."
            )
        parts[_KEYS[key]] = value
    params = parts.get("p", "float32")
    compute = parts.get("c", params)
    output = parts.get("o", "bf16" if compute in NAMED else compute)
    return Policy(params, compute, output, exempt, per_matmul_scale=_SCALED in given)


def as_policy(policy: Policy | str) -> Policy:
    if isinstance(policy, str):
        return get_policy(policy)
    if not isinstance(policy, Policy):
        raise TypeError(
            "policy must be a jmp_scale.Policy or its name, such as 'mixed', got a "
            f"{type(policy).__module__}.{type(policy).__name__}."
        )
    return policy
