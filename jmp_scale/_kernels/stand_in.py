"""cuDNN's attention, or a stand-in for it in a program that is compiled for an absent card.

The real kernel cannot be traced without the library, nor compiled without the driver. The stand-in
has its operands, layouts and residuals, so the program around it is the same. It cannot be run.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmp_scale._common.trees import PyTree
from jmp_scale._kernels.interception import Attention, intercepting_cudnn
from jmp_scale._kernels.stand_in_calls import Variant, attend

_AMPERE, _HOPPER = 8, 9

# The compute capability of the card that is stood in for. It is part of `jax.jit`'s cache key.
_capability = jax.make_user_context(None)


def cudnn_attention() -> Attention:
    """`jax.nn.dot_product_attention` on cuDNN, or under `standing_in` the stand-in for it."""
    if _capability.value is None:
        return functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return functools.partial(_stand_in, _capability.value)


@contextlib.contextmanager
def standing_in(capability: float) -> Iterator[None]:
    """Stands in for cuDNN on a card of that compute capability. Trace and lower inside it."""
    with _capability(capability), intercepting_cudnn(_replace):
        yield


def _replace(kernel: Attention) -> Attention:
    return cudnn_attention()


def _stand_in(
    capability: float,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
) -> PyTree:
    """The scale changes no cost, so it is not passed on."""
    lengths = {
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    _check_arguments(query=query, key=key, value=value, bias=bias, mask=mask, **lengths)
    q, k, v = map(_with_four_axes, (query, key, value))
    _check_card(capability, q)

    is_padded = any(given is not None for given in lengths.values())
    variant = Variant(
        is_causal=bool(is_causal),
        is_padded=is_padded,
        window=_window(local_window_size, is_causal and not is_padded),
        has_bias=bias is not None or mask is not None,
        has_bias_gradient=bias is not None,
    )
    operands = [q, k, v]
    if variant.has_bias:
        operands.append(_dense_bias(bias, mask, q, k))
    if is_padded:
        for given, x in zip(lengths.values(), (q, k), strict=True):
            whole = jnp.full(x.shape[:1], x.shape[1], jnp.int32)
            operands.append(whole if given is None else jnp.asarray(given))

    results = attend(variant, return_residual, *operands)
    out = results[0].reshape(jnp.shape(query))
    if not return_residual:
        return out
    return out, results[1].swapaxes(1, 2).astype(out.dtype).reshape(out.shape[:-1])


def _with_four_axes(x: ArrayLike) -> jax.Array:
    return jnp.expand_dims(jnp.asarray(x), range(4 - jnp.ndim(x)))


def _check_arguments(**arrays: ArrayLike | None) -> None:
    """Raises what JAX raises, under any implementation, for arrays that do not go together."""

    def plain_type(x: ArrayLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))

    types = {name: plain_type(jnp.asarray(x)) for name, x in arrays.items() if x is not None}
    jax.eval_shape(jax.nn.dot_product_attention, **types)


def _check_card(capability: float, q: jax.Array) -> None:
    """The messages start as JAX's do, because `autocast` tells a refused dtype by its message."""
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        raise NotImplementedError(f"Q must be fp16/bf16, got {q.dtype}")
    if capability < _AMPERE:
        raise NotImplementedError(
            f"cuDNN's attention needs compute capability 8.0 or more, but got {capability}."
        )
    widest, width = 256 if _HOPPER <= capability < 12 else 128, q.shape[-1]
    if width > widest or width % 8:
        raise NotImplementedError(
            f"The head dim must be <= {widest} and a multiple of 8, but got {width}."
        )


def _window(size: int | tuple[int, int] | None, ignores_right: bool) -> int:
    """How many keys a query sees at most, or 0 for no limit."""
    if size is None:
        return 0
    left, right = (size, size) if isinstance(size, int) else size
    if right and not ignores_right:
        raise ValueError(
            f"cuDNN doesn't support right window: {right} when causal mask is not used."
        )
    return left + 1


def _dense_bias(
    bias: ArrayLike | None, mask: ArrayLike | None, q: jax.Array, k: jax.Array
) -> jax.Array:
    """The kernel takes no mask, so a mask is added to its bias."""
    terms = [] if bias is None else [_with_four_axes(bias)]
    if mask is not None:
        lowest = jnp.finfo(q.dtype).min
        terms.append(jnp.where(_with_four_axes(mask), jnp.zeros((), q.dtype), lowest))
    total = functools.reduce(jnp.add, terms)
    if total.shape[2:] != (q.shape[1], k.shape[1]):
        rows, columns = total.shape[2:]
        raise ValueError(f"Bias must have same seq length as QKV, got {rows} and {columns}")
    return total
