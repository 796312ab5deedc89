"""Storing the wrapped optimizer's moments in 16 or 8 bits."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jmp_scale._common.trees import PyTree, is_floating, path_matches, path_name, widen
from jmp_scale._jaxpr.walk import Eqn, Var
from jmp_scale._scaling.state import (
    MOMENT8_VERSION,
    NARROW_VERSION,
    Moment8,
    Moment16,
    NarrowMoment,
    new_header,
)
from jmp_scale._scaling.storage import blockwise, rounding, split
from jmp_scale._scaling.traced import Traced

T = TypeVar("T")

_SMALLEST_LEAF = 4096  # Smaller leaves, such as biases, save too little to be worth any noise.

# The fields that are known to be decaying averages, in which a rounding error fades, and the type
# of their 8-bit codes. A subclass may use them otherwise, so only these very types count.
_MOMENT_FIELDS: dict[type, dict[str, DTypeLike]] = {
    optax.ScaleByAdamState: {"mu": jnp.int8, "nu": jnp.uint8},
    optax.ScaleByLionState: {"mu": jnp.int8},
    optax.TraceState: {"trace": jnp.int8},
    optax.contrib.MuonState: {"mu": jnp.int8},
}

MomentKey = tuple[Hashable, str]  # The path of an optimizer's state, and a field of it.
Stored = tuple[jax.Array, jax.Array | None]  # A leaf's values, and its exponents if it has any.


def _holds_moments(node: object) -> bool:
    return type(node) in _MOMENT_FIELDS


def moments_in(state: PyTree) -> dict[MomentKey, PyTree]:
    """Each moment that `moment_bits` applies to, whether it is quantized or not."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=_holds_moments)
    return {
        (path, field): getattr(node, field)
        for path, node in nodes
        for field in _MOMENT_FIELDS.get(type(node), ())
    }


def bits_of(moment: PyTree) -> int:
    return {Moment8: 8, Moment16: 16}.get(type(moment), 32)


def _map_moments(change: Callable[[MomentKey, PyTree, DTypeLike], PyTree], state: PyTree) -> PyTree:
    def visit(path: Hashable, node: PyTree) -> PyTree:
        fields = _MOMENT_FIELDS.get(type(node), {}).items()
        new = {name: change((path, name), getattr(node, name), code) for name, code in fields}
        return node._replace(**new) if new else node

    return jax.tree.map_with_path(visit, state, is_leaf=_holds_moments)


def _leaves(moment: NarrowMoment) -> list[Stored]:
    values, tree = jax.tree.flatten(moment.values)
    if isinstance(moment, Moment16):
        return [(x, None) for x in values]
    exponents = tree.flatten_up_to(moment.exponents)  # type: ignore[attr-defined]
    return list(zip(values, exponents, strict=True))


def _with_leaves(leaves: list[Stored], moment: NarrowMoment) -> NarrowMoment:
    tree = jax.tree.structure(moment.values)
    values = jax.tree.unflatten(tree, [x for x, _ in leaves])
    if isinstance(moment, Moment16):
        return moment._replace(values=values)
    return moment._replace(
        values=values, exponents=jax.tree.unflatten(tree, [e for _, e in leaves])
    )


@functools.partial(jax.jit, static_argnames=("dtype", "counts"))
def _quantize_leaf(
    x: jax.Array,
    dtype: DTypeLike,
    counts: blockwise.Shape | None,
    count: jax.Array | None = None,
    stream: ArrayLike = 0,
    for_exponents: jax.Array | None = None,
) -> Stored:
    """Rounds `x` stochastically, or to the nearest if there is no step `count`.

    `counts` is the number of groups along each axis, or None for a plain cast to `dtype`. The
    groups' exponents come from `for_exponents`, if it is given, and otherwise from `x`.
    """
    noise = (
        rounding.NEAREST
        if count is None
        else rounding.low_discrepancy_noise(x.shape, count, stream)
    )
    if counts is None:
        return split.round_to(x.astype(jnp.float32), dtype, noise), None
    x = x.astype(jnp.float32)
    if count is None:  # Given a new state's zeros, XLA would spend minutes folding the maxima.
        x = x + lax.optimization_barrier(jnp.zeros((), x.dtype))
    exponents = blockwise.exponents_for(x if for_exponents is None else for_exponents, counts)
    return blockwise.quantize(x, dtype, exponents, noise), exponents


def _shard_shape(x: jax.Array) -> blockwise.Shape:
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        return sharding.shard_shape(x.shape)
    return x.shape if isinstance(x, jax.core.Tracer) else x.sharding.shard_shape(x.shape)


def quantize_new(state: PyTree, bits: int, exact: Sequence[str]) -> PyTree:
    """A new optimizer state, with its known moments in `bits` bits, but the `exact` ones."""
    paths = [
        path_name(p) for x in moments_in(state).values() for p, _ in jax.tree.leaves_with_path(x)
    ]
    for pattern in exact if paths else ():
        if not any(path_matches(pattern, path) for path in paths):
            raise ValueError(
                f"exact_moments: {pattern!r} matches no parameter, such as {paths[0]!r}."
            )

    def store(path: jax.tree_util.KeyPath, x: jax.Array, code: DTypeLike) -> Stored:
        if any(path_matches(pattern, path_name(path)) for pattern in exact):
            return x, None
        if not is_floating(x) or x.dtype.itemsize > 4 or x.size < _SMALLEST_LEAF:
            return x, None
        if bits == 16 or not (block := blockwise.group_shape(x.shape, _shard_shape(x))):
            return _quantize_leaf(x, jnp.bfloat16, None)
        return _quantize_leaf(
            x, code, tuple(n // side for n, side in zip(x.shape, block, strict=True))
        )

    def narrow(_: MomentKey, moment: PyTree, code: DTypeLike) -> NarrowMoment:
        header = new_header(NARROW_VERSION if bits == 16 else MOMENT8_VERSION)
        empty = Moment16(*header, moment) if bits == 16 else Moment8(*header, moment, None)
        return _with_leaves(
            [store(*pair, code) for pair in jax.tree.leaves_with_path(moment)], empty
        )

    return state if bits == 32 else _map_moments(narrow, state)


def dequantize(state: PyTree) -> PyTree:
    """The state as the wrapped optimizer knows it, with float32 moments."""

    def wide(_: MomentKey, moment: PyTree, code: DTypeLike) -> PyTree:
        if not isinstance(moment, NarrowMoment):
            return moment
        leaves = [
            widen(x) if e is None else blockwise.dequantize(x, e, moment.version)
            for x, e in _leaves(moment)
        ]
        return jax.tree.unflatten(jax.tree.structure(moment.values), leaves)

    return _map_moments(wide, state)


def quantize_like(
    state: PyTree, old: PyTree, recomputed: dict[MomentKey, PyTree] | None = None
) -> PyTree:
    """Stores the moments of `state` as `old` does.

    A step passes `recomputed`, the same moments again, to take the exponents from. Rounding is then
    stochastic. Without it, as when a checkpoint is converted, rounding is to the nearest.
    """
    before, streams = moments_in(old), itertools.count()

    def store(
        x: jax.Array, for_exponents: jax.Array, like: Stored, count: jax.Array | None
    ) -> Stored:
        values, exponents = like
        if exponents is None and values.dtype != jnp.bfloat16:
            return x.astype(values.dtype), None
        counts = None if exponents is None else exponents.shape
        return _quantize_leaf(
            x, values.dtype, counts, count, next(streams), for_exponents.astype(jnp.float32)
        )

    def narrow(key: MomentKey, moment: PyTree, code: DTypeLike) -> PyTree:
        like = before.get(key)
        if not isinstance(like, NarrowMoment):
            return moment
        for_exponents, count = (recomputed[key], like.count) if recomputed else (moment, None)
        rows = zip(
            jax.tree.leaves(moment), jax.tree.leaves(for_exponents), _leaves(like), strict=True
        )
        leaves = [store(*row, count) for row in rows]
        if isinstance(like, Moment8):
            like = like._replace(version=jnp.maximum(like.version, MOMENT8_VERSION))
        return _with_leaves(leaves, like._replace(count=like.count + int(bool(recomputed))))

    return _map_moments(narrow, state)


def update_quantized(
    update: Callable[[PyTree], tuple[T, PyTree]], state: PyTree, *, is_traced: bool
) -> tuple[T, PyTree]:
    """Runs `update` on the widened state, and stores the new state that it returns.

    With 8 bits, one kernel finds each group's exponent and a second computes the codes. XLA would
    write the new moments out in float32 between the two. So the first kernel recomputes them from
    the old codes, behind a barrier that stops XLA from merging the two computations.
    """
    if not (is_traced and 8 in map(bits_of, moments_in(state).values())):
        result, new = update(dequantize(state))
        return result, quantize_like(new, state, moments_in(new))
    traced = Traced(lambda state: update(dequantize(state)), state)

    def replay(eqns: list[Eqn], outputs: PyTree, inputs: Mapping[Var, jax.Array]) -> PyTree:
        targets, tree = jax.tree.flatten(outputs)
        return jax.tree.unflatten(tree, map(jnp.asarray, traced.replay(eqns, targets, inputs)))

    result, new = replay(traced.eqns, traced.outputs, traced.inputs)
    wanted = moments_in(traced.outputs[1])
    eqns = traced.ancestors(jax.tree.leaves(list(wanted.values())))
    if any(eqn.effects for eqn in eqns):
        return result, quantize_like(new, state, moments_in(new))
    stored = [m.values for m in moments_in(traced.args[0]).values() if isinstance(m, Moment8)]
    behind_barrier = {
        v: lax.optimization_barrier(traced.inputs[v]) for v in jax.tree.leaves(stored)
    }
    recomputed = replay(eqns, list(wanted.values()), traced.inputs | behind_barrier)
    return result, quantize_like(new, state, dict(zip(wanted, recomputed, strict=True)))


def with_counts_of(old: PyTree, state: PyTree) -> PyTree:
    """`state`, with the step counts of `old`, so that its rounding noise does not start over."""
    before = moments_in(old)

    def copy_count(key: MomentKey, moment: PyTree, code: DTypeLike) -> PyTree:
        both = isinstance(moment, NarrowMoment) and isinstance(before.get(key), NarrowMoment)
        return moment._replace(count=before[key].count) if both else moment

    return _map_moments(copy_count, state)
