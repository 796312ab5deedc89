"""Kernels that the user calls. They cannot be rewritten, so they get narrow inputs when traced."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._common.trees import PyTree, widen
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.walk import Eqn, Value, aval_of, nominal, size
from jmp_scale._precision.recipes import Recipe

P = ParamSpec("P")
T = TypeVar("T")

NARROW_KERNEL = "Pallas kernel with narrow inputs"
# What JAX says when cuDNN is given float32, without a mask and with one.
_REFUSALS = ("Q must be fp16/bf16", "Unsupported dtype for inputs")

# Unlike a context variable, it is part of the key under which `jax.jit` keeps a trace.
_dtype = jax.make_user_context(None)
_attention = jax.nn.dot_product_attention
_lock = threading.Lock()
_replaced: list[Callable[..., PyTree]] = []  # One for each trace that needs the stand-in.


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


@functools.wraps(_attention)
def _stand_in(*args: Value, **kwargs: Value) -> PyTree:
    is_cudnn = kwargs.get("implementation") == "cudnn"
    return (narrow_inputs(_attention) if is_cudnn else _attention)(*args, **kwargs)


@contextlib.contextmanager
def _narrow_cudnn() -> Iterator[None]:
    """To a thread that is in no `autocast`, the stand-in is JAX's own function."""
    with _lock:
        _replaced.append(jax.nn.dot_product_attention)
        jax.nn.dot_product_attention = _stand_in
    try:
        yield
    finally:
        with _lock:
            jax.nn.dot_product_attention = _replaced.pop()


def traced(trace: Callable[[], T], recipe: Recipe | None) -> T:
    """Calls `trace` with narrow inputs for its kernels.

    JAX refuses float32 for cuDNN before it records anything, so there is no equation to rewrite.
    Only a function that has failed in that way is traced again, with a stand-in that casts.
    """
    with kernels_in(recipe):
        for context in (contextlib.nullcontext, _narrow_cudnn):
            try:
                with context():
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


def grid_steps(eqn: Eqn) -> int:
    """How often an equation runs its body side by side. A length set at run time counts as 1."""
    grid = eqn.params["grid_mapping"].grid if eqn.primitive.name == p.PALLAS else ()
    return math.prod(n for n in grid if isinstance(n, int))


def is_narrow_kernel(eqn: Eqn) -> bool:
    operands = map(aval_of, eqn.invars if eqn.primitive.name == p.PALLAS else ())
    return any(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in operands)


def attention_flops(eqn: Eqn) -> int:
    """Those of cuDNN's two matmuls, with nothing taken off for a mask."""
    query, key, value = (aval_of(v).shape for v in eqn.invars[:3])
    keys = nominal(key[-2 if eqn.params["layout"] else -3])
    return 2 * size(eqn.invars[0]) // query[-1] * keys * (query[-1] + value[-1])
