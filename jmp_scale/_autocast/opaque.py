"""Casting the inputs of kernels that the user calls, as their bodies cannot be rewritten."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import widen
from jmp_scale._kernels.interception import intercepting_cudnn
from jmp_scale._precision.recipes import Recipe

P = ParamSpec("P")
T = TypeVar("T")

# What JAX says when cuDNN is given float32, without a mask and with one.
_REFUSALS = ("Q must be fp16/bf16", "Unsupported dtype for inputs")

# The dtype that kernels get. Unlike a context variable, it is part of `jax.jit`'s cache key.
_dtype = jax.make_user_context(None)


def kernels_in(recipe: Recipe | None) -> contextlib.AbstractContextManager[None]:
    """Sets the dtype that `narrow_inputs` gives. A recipe of None stands for float32."""
    # A kernel takes no scales, and only bfloat16 has the range to do without them.
    return _dtype(recipe and ("bfloat16" if recipe.scaled else recipe.element))


def _is_wide(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and x.dtype == jnp.float32 and x.ndim > 0


def narrow_inputs(kernel: Callable[P, T]) -> Callable[P, T]:
    """Makes `autocast` pass 16-bit arrays to a kernel that it cannot rewrite, such as a Pallas one.

    Inside an `autocast`, the float32 arrays among the arguments are cast to the policy's compute
    dtype, and narrow results are cast back to float32. A kernel takes no scales, so under a policy
    that scales its operands the dtype is bfloat16. Scalars, and any arrays that `kernel` closes
    over, are not cast.

    Args:
      kernel: The function that calls the kernel.

    Returns:
      A function like `kernel`. Outside `autocast`, and inside `full_precision`, it casts nothing.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> @jms.narrow_inputs
      ... def kernel(x):
      ...     print("the kernel gets", x.dtype)
      ...     return 2 * x
      >>> print(jms.autocast(kernel, "mixed")(jnp.ones(4)).dtype)
      the kernel gets bfloat16
      float32
      >>> _ = kernel(jnp.ones(4))
      the kernel gets float32
    """
    if not callable(kernel):
        raise TypeError(f"kernel must be a function, got {kernel!r}. Call narrow_inputs(kernel).")

    @functools.wraps(kernel, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _dtype.value or not any(map(_is_wide, jax.tree.leaves((args, kwargs)))):
            return kernel(*args, **kwargs)
        narrowed = lambda x: jnp.asarray(x).astype(_dtype.value) if _is_wide(x) else x
        args, kwargs = jax.tree.map(narrowed, (args, kwargs))
        return jax.tree.map(widen, kernel(*args, **kwargs))

    return wrapped


def traced(trace: Callable[[], T], recipe: Recipe | None) -> T:
    """Calls `trace` with narrow inputs for its kernels.

    JAX refuses float32 for cuDNN before it records anything, so there is no equation to rewrite.
    A function that fails in that way is traced again, with JAX's attention patched to cast.
    """
    with kernels_in(recipe):
        for context in (contextlib.nullcontext(), intercepting_cudnn(narrow_inputs)):
            try:
                with context:
                    return trace()
            except (NotImplementedError, ValueError) as error:
                if not str(error).startswith(_REFUSALS):
                    raise
                refusal = error
    refusal.add_note(
        "cuDNN's attention cannot run in float32. Keep it out of full_precision, and either call "
        "it by its full name, jax.nn.dot_product_attention, or wrap it in jmp_scale.narrow_inputs."
    )
    raise refusal
