"""Standard attention by a platform's kernel, with the rows that it cannot compute corrected.

The forward pass gives the result and the log-sum-exp, and the backward pass takes them. The
log-sum-exp is two terms, since the first may be a mask's -1e38, in which the second would be lost.
Queries, keys and values are `[batch, length, heads, width]`.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._kernels import hidden_keys
from jmp_scale._kernels.masks import Mask

HARD_FILL = -1e30  # A logit this low loses to any score.
ABSORBING = -(2.0**26)  # Float32 loses a score that it adds to a bias this low.
_UNDERFLOW = -110  # The exponential of this is zero in float32.
_NO_WEIGHT = 1e30  # As a row's log-sum-exp, it keeps that row out of the backward kernel.
_SHRINK = 2.0**-30


class Operands(NamedTuple):
    """Attention with `logits = where(mask, scale * q @ k.T + bias, filled)`.

    `bias` and `filled` are float32, and broadcast to `[batch, heads, queries, keys]`.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None = None
    filled: jax.Array | None = None


class Kept(NamedTuple):
    result: jax.Array
    shift: jax.Array
    rest: jax.Array


class Core(Protocol):
    """A kernel. It gives masked keys no weight, and anything finite for a row with no keys."""

    def forward(self, x: Operands, mask: Mask) -> tuple[jax.Array, jax.Array]:
        """The result, and its log-sum-exp as `[batch, heads, queries]`."""

    def backward(
        self, x: Operands, mask: Mask, result: jax.Array, sums: jax.Array, cotangent: jax.Array
    ) -> Operands:
        """The gradients."""


class _Rows(NamedTuple):
    """What the kernel is given, and for each row as `[batch, heads, queries]`, how it differs.

    Attributes:
      given: The kernel's operands.
      shift: What was taken off the bias, so that it keeps its precision in 16 bits.
      is_empty: Whether the row has no key that can get weight.
      is_absorbed: Whether its bias is so low that its scores are lost.
    """

    given: Operands
    shift: jax.Array
    is_empty: jax.Array | None
    is_absorbed: jax.Array | None


def _like_queries(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2)[..., None]


def _unless(is_taken: jax.Array | None, fill: float, x: jax.Array) -> jax.Array:
    return x if is_taken is None else jnp.where(is_taken, fill, x)


@dataclasses.dataclass(frozen=True)
class Flash:
    """A kernel, and what is known of the logits at trace time.

    Attributes:
      core: The kernel.
      fill: The logit of every masked key, or None if the operands give those.
      may_be_empty: Whether a row may have no keys.
      may_absorb: Whether the bias may be lower than `ABSORBING`.
    """

    core: Core
    fill: float | None
    may_be_empty: bool
    may_absorb: bool

    @property
    def _shares(self) -> bool:
        """Whether masked keys may get a part of a row's weight, and not just all or none."""
        if self.fill is None or self.fill > HARD_FILL:
            return True
        return self.may_absorb and self.fill > -jnp.inf

    def _filled(self, x: Operands) -> jax.Array:
        return jnp.float32(self.fill) if x.filled is None else x.filled

    def _rows(self, x: Operands, mask: Mask) -> _Rows:
        given = Operands(x.q, x.k, x.v)
        if x.bias is None:
            is_empty = mask.is_empty() if self.may_be_empty else None
            return _Rows(given, jnp.zeros((1, 1, 1), jnp.float32), is_empty, None)
        top = jnp.where(mask.visible(), x.bias, -jnp.inf).max(-1)
        is_empty = top == -jnp.inf if self.may_be_empty or self.may_absorb else None
        shift = _unless(is_empty, 0, top)
        given = given._replace(bias=x.bias - shift[..., None])
        if not self.may_absorb:
            return _Rows(given, shift, is_empty, None)
        is_absorbed = shift < ABSORBING
        q = jnp.where(_like_queries(is_absorbed), 0, x.q)
        return _Rows(given._replace(q=q), shift, is_empty, is_absorbed)

    def _mean(self, v: jax.Array, heads: int) -> jax.Array:
        """The result of a row with no keys."""
        mean = hidden_keys.for_each_head(v.mean(1, jnp.float32, keepdims=True), heads)
        return mean * jnp.nan if self.fill == -jnp.inf else mean

    def forward(self, x: Operands, mask: Mask) -> Kept:
        rows, heads = self._rows(x, mask), x.q.shape[2]
        result, rest = self.core.forward(rows.given, mask)
        shift = jnp.broadcast_to(rows.shift, rest.shape)
        if self._shares:
            shift = _unless(rows.is_empty, -jnp.inf, shift)
            return self._with_masked_keys(x, mask, Kept(result, shift, rest))
        if rows.is_empty is None or self.fill is None:
            return Kept(result, shift, rest)
        mean = self._mean(x.v, heads).astype(result.dtype)
        return Kept(
            jnp.where(_like_queries(rows.is_empty), mean, result),
            jnp.where(rows.is_empty, self.fill, shift),
            jnp.where(rows.is_empty, jnp.log(jnp.float32(x.v.shape[1])), rest),
        )

    def _with_masked_keys(self, x: Operands, mask: Mask, seen: Kept) -> Kept:
        filled = self._filled(x)
        top = hidden_keys.highest(mask, filled)

        def corrected(seen: Kept) -> Kept:
            masked = hidden_keys.sums(mask, filled, x.v, x.q.shape[2])
            level = jnp.where(masked.weights > 0, top, -jnp.inf)
            shift = jnp.maximum(seen.shift, level)
            own, other = (seen.shift - shift) + seen.rest, level - shift
            rest = jnp.logaddexp(own, other + jnp.log(masked.weights))
            result = seen.result * _like_queries(jnp.exp(own - rest))
            result += masked.values * _like_queries(jnp.exp(other - rest))
            return Kept(result.astype(seen.result.dtype), shift, rest)

        has_none = (top - seen.shift) - seen.rest < _UNDERFLOW
        return lax.cond(has_none.all(), lambda seen: seen, corrected, seen)

    def backward(self, x: Operands, mask: Mask, kept: Kept, cotangent: jax.Array) -> Operands:
        """The kernel is given the whole row's sums, so it is right for the keys that it sees."""
        rows, result = self._rows(x, mask), kept.result
        sums = jnp.minimum((kept.shift - rows.shift) + kept.rest, _NO_WEIGHT)
        sums = _unless(rows.is_empty, _NO_WEIGHT, sums)
        if self.fill == -jnp.inf and rows.is_empty is not None:
            result = jnp.where(_like_queries(rows.is_empty), 0, result)
        found = self.core.backward(rows.given, mask, result, sums, cotangent)
        if found.bias is not None and x.bias is not None:
            found = found._replace(bias=summed_like(found.bias, x.bias))
        if rows.is_absorbed is not None:
            found = self._with_absorbed_rows(x, mask, rows, (result, sums, cotangent), found)
        if self._shares:
            return self._to_masked_keys(x, mask, kept, cotangent, found)
        if rows.is_empty is None:
            return found
        total = jnp.where(_like_queries(rows.is_empty), cotangent, 0)
        total = total.sum(1, jnp.float32, keepdims=True)
        (extra,) = jax.vjp(lambda v: self._mean(v, x.q.shape[2]), x.v.astype(jnp.float32))[1](total)
        extra = jnp.where(rows.is_empty.any(), extra, 0) if self.fill == -jnp.inf else extra
        return found._replace(v=(found.v + extra).astype(x.v.dtype))

    def _with_absorbed_rows(
        self, x: Operands, mask: Mask, rows: _Rows, given: tuple[jax.Array, ...], found: Operands
    ) -> Operands:
        """Those rows' queries were zeroed, so they gave the keys no gradient.

        Queries that are merely tiny leave the weights as they are, and do give one.
        """
        assert rows.is_absorbed is not None
        is_absorbed, (result, sums, cotangent) = rows.is_absorbed, given
        ranged = lambda x: x.astype(jnp.bfloat16)

        def corrected(grad: jax.Array) -> jax.Array:
            tiny = Operands(ranged(x.q) * _SHRINK, ranged(x.k), ranged(x.v), rows.given.bias)
            only = jnp.where(is_absorbed, sums, _NO_WEIGHT)
            more = self.core.backward(tiny, mask, ranged(result), only, ranged(cotangent))
            return (grad + more.k.astype(jnp.float32) / _SHRINK).astype(grad.dtype)

        return found._replace(k=lax.cond(is_absorbed.any(), corrected, lambda k: k, found.k))

    def _to_masked_keys(
        self, x: Operands, mask: Mask, kept: Kept, cotangent: jax.Array, found: Operands
    ) -> Operands:
        filled = self._filled(x)
        level = (hidden_keys.highest(mask, filled) - kept.shift) - kept.rest

        def corrected(grad: jax.Array) -> tuple[jax.Array, jax.Array]:
            of = lambda v, filled: hidden_keys.sums(mask, filled, v, x.q.shape[2])
            masked, pull_back = jax.vjp(of, x.v, filled)
            weight = jnp.exp(jnp.where(masked.weights > 0, level, -jnp.inf))
            mean = (cotangent.astype(jnp.float32) * kept.result).sum(-1).swapaxes(1, 2)
            given = (_like_queries(weight) * cotangent, -weight * mean)
            extra, other = pull_back(hidden_keys.Sums(*map(summed_like, given, masked)))
            return grad + extra, other

        unchanged = lambda grad: (grad, jnp.zeros_like(filled))
        v, other = lax.cond((level < _UNDERFLOW).all(), unchanged, corrected, found.v)
        return found._replace(v=v, filled=None if x.filled is None else other)


def summed_like(gradient: jax.Array, x: jax.Array) -> jax.Array:
    """The gradient of `x`, from that of its broadcast form."""
    axes = tuple(i for i, n in enumerate(x.shape) if n == 1)
    return gradient.sum(axes, jnp.float32, keepdims=True).astype(x.dtype)
