"""A loss scale of its own for one layer of a model that is cast by hand."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._autocast.settings import check_margin
from jmp_scale._common.trees import PyTree, is_floating, is_inexact, widen
from jmp_scale._jaxpr.staging import stage
from jmp_scale._jaxpr.walk import Value
from jmp_scale._precision.quantizers import Quantizer, inverse
from jmp_scale._scaling.scales import times

P = ParamSpec("P")
T = TypeVar("T")


def _shared_scale(cotangents: list[Value], margin: int) -> jax.Array:
    quantizer = Quantizer("float16", "tensor", margin)
    scales = [quantizer.scale(c, range(c.ndim)).squeeze() for c in cotangents if is_floating(c)]
    scale = functools.reduce(jnp.maximum, scales, jnp.float32(2.0**-126))
    # The layer's backward pass may sum over shards, which must then be on one scale.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(scale, axes) if axes else scale


def per_layer_scale(fun: Callable[P, T], *, margin: int = 12) -> Callable[P, T]:
    """Gives a layer that you cast to float16 by hand a loss scale of its own.

    In the backward pass, the cotangent is multiplied by a power of two as it enters the layer, and
    the gradients are divided by it as they leave. Under `autocast`, use `per_matmul_scale` instead.

    Pass float32 arguments and cast them inside `fun`. The gradient of a float16 argument has to be
    float16, so it could underflow again. Forward-mode derivatives are not supported.

    Args:
      fun: The layer.
      margin: The largest cotangent is scaled to just under `2**(15 - margin)`. The spare bits keep
        the layer's float16 sums, such as a weight's gradient over the batch, from overflowing.

    Returns:
      A function like `fun` whose narrow results are cast to float32, so that their cotangents
      arrive in float32.

    Examples:
      A gradient of 1e-9 underflows in float16 unless it is scaled:

      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> def layer(w):
      ...     return jnp.ones(4, jnp.float16) @ w.astype(jnp.float16)
      >>> def gradient(layer):
      ...     return jax.grad(lambda w: 1e-9 * layer(w).astype(jnp.float32))(jnp.ones(4))[0]
      >>> print(f"{gradient(layer):.0e} {gradient(jms.per_layer_scale(layer)):.0e}")
      0e+00 1e-09
    """
    check_margin(margin)

    @functools.wraps(fun, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        # Tracing makes inputs of the parameters that `fun` closes over, so they are unscaled too.
        staged = stage(fun, args, kwargs)
        jaxpr = staged.jaxpr.jaxpr

        def layer(consts: list[Value], inputs: list[Value]) -> list[Value]:
            return list(map(widen, jax.core.eval_jaxpr(jaxpr, consts, *inputs)))

        def backward(pull_back: Callable[..., PyTree], cotangents: list[Value]) -> PyTree:
            scale = _shared_scale(cotangents, margin)

            def scaled(tree: PyTree, by: jax.Array) -> PyTree:
                each = lambda x: times(x, by).astype(x.dtype) if is_inexact(x) else x
                return jax.tree.map(each, tree)

            return scaled(pull_back(scaled(cotangents, inverse(scale))), scale)

        call = jax.custom_vjp(layer)
        call.defvjp(lambda *a: jax.vjp(layer, *a), backward)
        return staged.finish(call(list(staged.jaxpr.consts), staged.inputs))

    return wrapped
