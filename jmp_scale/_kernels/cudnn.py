"""cuDNN's attention, for any lengths, head sizes and masks that can be put in its terms."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels import partition
from jmp_scale._kernels.flash import Operands, summed_like
from jmp_scale._kernels.interception import Attention
from jmp_scale._kernels.masks import CAUSAL, UNLIMITED, Mask, Window
from jmp_scale._kernels.partition import BIAS, KEYS, LENGTHS, QUERIES, SUMS
from jmp_scale._kernels.passes import SplitAttention

WIDEST_HEAD = 256  # From Hopper on. Earlier cards take half of that, and JAX raises for more.
# What JAX raises for a card, a cuDNN or arguments that it does not take.
REFUSALS = (NotImplementedError, RuntimeError, SystemError, ValueError)
_WIDTH_STEP = 8
_OLDEST_CARD = 8.0
# cuDNN multiplies a bias by a constant, so a mask's value must leave it room.
_LOWEST_BIAS = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
_AXES = {"bias": BIAS, "mask": BIAS, "key_value_seq_lengths": LENGTHS}


def check_card() -> None:
    """Raises a `NotImplementedError` if the attached card is too old, which JAX does not check."""
    if jax.default_backend() == "gpu":
        capability = float(jax.local_devices()[0].compute_capability)
        if capability < _OLDEST_CARD:
            raise NotImplementedError(f"this card's compute capability is {capability}")


def flags(shape: tuple[int, int], window: Window, has_lengths: bool, is_dense: bool) -> Window:
    """The part of a window that the kernel applies by itself. Its causal mask has no offset."""
    left, right = window
    if right != 0 or shape[0] != shape[1] or (left is not None and left < 0):
        return UNLIMITED
    return CAUSAL if has_lengths or is_dense else window


def _padded(x: jax.Array, *sizes: int | None, fill: float = 0) -> jax.Array:
    widths = [(0, (size or n) - n) for n, size in zip(x.shape, sizes, strict=True)]
    return jnp.pad(x, widths, constant_values=fill) if any(n for _, n in widths) else x


def _cut_like(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return x[tuple(slice(n) for n in shape)]


def _sizes(x: Operands) -> tuple[int, int, int]:
    """The lengths and the head's width that the kernel is given. Training needs even lengths."""
    up = lambda n, step: -(-n // step) * step
    return (
        up(x.q.shape[1], 2),
        up(x.k.shape[1], 2),
        up(max(x.q.shape[3], x.v.shape[3]), _WIDTH_STEP),
    )


def _masking(x: Operands, mask: Mask) -> tuple[Window, dict[str, jax.Array]]:
    """The kernel's window, and its other arguments by name. They leave no row without a key."""
    queries, keys, _ = _sizes(x)
    is_dense = mask.dense is not None or x.bias is not None
    window = flags(mask.shape, mask.window, mask.lengths is not None, is_dense)
    if not is_dense and window == mask.window:
        if mask.lengths is None and (keys == mask.shape[1] or window != UNLIMITED):
            return window, {}
        lengths = mask.shape[1] if mask.lengths is None else jnp.maximum(mask.lengths, 1)
        return window, {"key_value_seq_lengths": jnp.full(len(x.q), lengths, jnp.int32)}
    visible = mask.visible()
    if x.bias is not None:
        visible &= x.bias != -jnp.inf
    is_empty = ~visible.any(-1, keepdims=True)
    whole = lambda x: jnp.broadcast_to(x, (*x.shape[:2], *mask.shape))
    if x.bias is None:
        dense = _padded(whole(visible | is_empty), None, None, None, keys, fill=False)
        return window, {"mask": _padded(dense, None, None, queries, None, fill=True)}
    lowest = _LOWEST_BIAS[x.q.dtype.name]
    bias = jnp.where(visible, jnp.maximum(x.bias, lowest), jnp.where(is_empty, 0, lowest))
    bias = _padded(whole(bias).astype(x.q.dtype), None, None, None, keys, fill=lowest)
    return window, {"bias": _padded(bias, None, None, queries, None)}


@dataclasses.dataclass(frozen=True)
class Cudnn:
    """The kernel's two passes.

    Attributes:
      attention: `jax.nn.dot_product_attention` on cuDNN.
      scale: The factor of the scores.
      spec: How the queries are sharded, or None if only the partitioner knows.
      learns_bias: Whether the bias needs its gradient.
    """

    attention: Attention
    scale: float
    spec: jax.P | None = None
    learns_bias: bool = False

    def _passes(self, window: Window, names: Sequence[str], *args: Value) -> SplitAttention:
        count = 4 if self.learns_bias else 3
        fixed = dict(zip(names[count - 3 :], args[count:], strict=True))
        if "key_value_seq_lengths" in fixed:
            fixed["query_seq_lengths"] = jnp.full(len(args[0]), args[0].shape[1], jnp.int32)
        attend = functools.partial(
            self.attention,
            scale=self.scale,
            is_causal=window != UNLIMITED,
            local_window_size=None if window[0] is None else window,
            **fixed,
        )
        return SplitAttention(attend, *args[:count])

    def _arguments(self, x: Operands, mask: Mask) -> tuple[Value, list[Value], list[str]]:
        """A function from the arguments to the passes, those arguments, and their axes."""
        (queries, keys, width), (window, others) = _sizes(x), _masking(x, mask)
        pairs = (x.q, queries), (x.k, keys), (x.v, keys)
        args = [*(_padded(array, None, n, None, width) for array, n in pairs), *others.values()]
        axes = [QUERIES, KEYS, KEYS, *(_AXES[name] for name in others)]
        return functools.partial(self._passes, window, tuple(others)), args, axes

    def forward(self, x: Operands, mask: Mask) -> tuple[jax.Array, jax.Array]:
        passes, args, axes = self._arguments(x, mask)
        run = lambda *args: passes(*args).forward()
        result, sums = partition.call(run, args, axes, [(QUERIES, None), (SUMS, None)], self.spec)
        return _cut_like(result, (*x.q.shape[:3], x.v.shape[3])), sums[..., : x.q.shape[1]]

    def backward(
        self, x: Operands, mask: Mask, result: jax.Array, sums: jax.Array, cotangent: jax.Array
    ) -> Operands:
        passes, args, axes = self._arguments(x, mask)
        result, cotangent = (_padded(y, *args[0].shape) for y in (result, cotangent))
        sums = _padded(sums, None, None, args[0].shape[1], fill=1e30)
        run = lambda *args: passes(*args[:-3]).backward(*args[-3:])
        like = [(own, i) for i, own in enumerate(axes[: 4 if self.learns_bias else 3])]
        found = partition.call(
            run, [*args, result, sums, cotangent], [*axes, QUERIES, SUMS, QUERIES], like, self.spec
        )
        q, k, v = (_cut_like(grad, y.shape) for grad, y in zip(found, x[:3], strict=False))  # type: ignore[union-attr]
        if mask.lengths is not None and LENGTHS in axes:  # The kernel may not write the rest.
            is_written = jnp.arange(k.shape[1]) < mask.lengths[:, None]
            k, v = (jnp.where(is_written[..., None, None], grad, 0) for grad in (k, v))
        if x.bias is None or not self.learns_bias:
            return Operands(q, k, v)
        bias = _cut_like(found[3], (*found[3].shape[:2], *mask.shape))
        return Operands(q, k, v, summed_like(bias, x.bias))
