"""Master weights of narrow parameters.

What the state stores for one parameter is called its copy. With `master_bits=32` that is the whole
value in float32. With 24 it is a remainder of one byte (see `split.py`), and with 16 it is None.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jmp_scale._common.trees import PyTree, is_narrow, widen
from jmp_scale._precision.casts import saturating_cast
from jmp_scale._scaling.leaves import Layout, Leaves
from jmp_scale._scaling.lookup import find_guard, is_bare, replace_guard, unbox
from jmp_scale._scaling.state import LossScaleState, Master16, Master24, NarrowMaster, new_header
from jmp_scale._scaling.storage import split

T = TypeVar("T")


def new_master(layout: Layout, params: Leaves, bits: int) -> PyTree:
    """The `master` field of a new state, where some of `params` are narrow."""
    if bits == 16:
        return Master16(*new_header())
    if bits == 32:
        return layout.put([jnp.array(p, jnp.float32) if is_narrow(p) else None for p in params])
    zeros = [jnp.zeros_like(p, split.REMAINDERS[p.dtype]) if is_narrow(p) else None for p in params]
    return Master24(*new_header(), layout.put(zeros))


def bits_of(master: PyTree) -> int:
    return {Master24: 24, Master16: 16}.get(type(master), 32)


def _tree_of(master: PyTree) -> PyTree:
    if isinstance(master, NarrowMaster):
        return master.remainders if isinstance(master, Master24) else None
    return master


def copies_in(master: PyTree, layout: Layout) -> Leaves:
    """For each parameter, its float32 copy, its remainder, or None."""
    tree = _tree_of(master)
    return [None] * len(layout.names) if tree is None else layout.take(tree)


def with_copies(master: PyTree, copies: Leaves, layout: Layout) -> PyTree:
    """`master`, with other copies or remainders."""
    if isinstance(master, Master24):
        return master._replace(remainders=layout.put(copies))
    return master if master is None or isinstance(master, Master16) else layout.put(copies)


def _is_remainder(copy: jax.Array | None) -> bool:
    return copy is not None and copy.dtype in split.PARAMETERS


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def weight(param: jax.Array, master: jax.Array | None) -> jax.Array:
    """The full-precision value of a parameter, which the optimizer works on.

    An element that no longer equals its rounded master has been loaded or edited since the last
    step, so its own value is used. Bits are compared because XLA may skip a rounding between two
    float operations.
    """
    if master is None:
        return widen(param)
    if _is_remainder(master):
        fits = split.PARAMETERS[master.dtype] == param.dtype
        return split.join(param, master) if fits else widen(param)
    wide = widen(param)
    same = _bits(saturating_cast(master, param.dtype)) == _bits(param)
    return jnp.where(same, master, wide)


def _exported_weight(param: jax.Array, master: jax.Array | None) -> jax.Array:
    """`weight`, nudged by one float32 step wherever a cast would not give `param` back."""
    value = weight(param, master)
    if not (_is_remainder(master) and is_narrow(param)):
        return value
    same = _bits(saturating_cast(value, param.dtype)) == _bits(param)
    return jnp.where(same, value, jnp.nextafter(value, widen(param)))


def convert_master(old: PyTree, fresh: PyTree, params: PyTree) -> PyTree:
    """`fresh`, the master of a new state for `params`, with the digits that `old` holds."""

    def convert(
        param: jax.Array, new: jax.Array | None, kept: jax.Array | None
    ) -> jax.Array | None:
        if new is None or kept is None:
            return new
        if new.dtype == kept.dtype:
            return kept
        value = _exported_weight(param, kept)
        return split.remainder_of(value, param) if _is_remainder(new) else value

    layout = Layout.of(params)
    copies = map(convert, layout.take(params), copies_in(fresh, layout), copies_in(old, layout))
    if isinstance(old, NarrowMaster) and isinstance(fresh, NarrowMaster):
        fresh = fresh._replace(count=old.count)
    return with_copies(fresh, list(copies), layout)


def delta(param: jax.Array, target: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The update that takes `param` exactly to `target`. It needs a wider `dtype` than theirs."""
    return _widen_rounded(target).astype(dtype) - param.astype(dtype)


def _widen_rounded(x: jax.Array) -> jax.Array:
    """Widens `x`, and rounds it again in case XLA drops the cast that made it narrow.

    A barrier would keep that cast, but would also split the update into two kernels.
    """
    if not is_narrow(x):
        return x
    wide, narrow, single = widen(x), jnp.finfo(x.dtype), jnp.finfo(jnp.float32)
    rounded = lax.reduce_precision(wide, single.nexp, narrow.nmant)
    if narrow.minexp == single.minexp:
        return rounded
    spacing = float(narrow.smallest_subnormal)
    subnormal = wide + lax.stop_gradient(jnp.round(wide / spacing) * spacing - wide)
    return jnp.where(jnp.abs(wide) < float(narrow.smallest_normal), subnormal, rounded)


def master_weights(state: PyTree, params: T) -> T:
    """Returns `params` at full precision: each narrow leaf is replaced by its master weight.

    Use it to export a model that was trained with 16-bit parameters.

    Args:
      state: An optimizer state from `with_loss_scale`.
      params: The parameters that go with it.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> tx = jms.with_loss_scale(optax.sgd(0.001), jms.NoOpLossScale())
      >>> params = jnp.array(1.0, jnp.bfloat16)
      >>> params, state = jms.apply_gradients(tx, jnp.array(1.0), tx.init(params), params)
      >>> float(params)  # The step is too small for bfloat16.
      1.0
      >>> round(float(jms.master_weights(state, params)), 6)
      0.999
    """
    master = _tree_of(find_guard(state).master)
    layout = Layout.of(params)
    leaves = layout.take(params)
    copies = [None] * len(leaves) if master is None else _copies_by_order(layout, master, params)
    return layout.put([_exported_weight(p, m) for p, m in zip(leaves, copies, strict=True)], params)


def _copies_by_order(layout: Layout, master: PyTree, params: PyTree) -> Leaves:
    # Matched by order, as NNX wraps the leaves of parameters and of state differently.
    narrow = [is_narrow(leaf) for leaf in layout.take(params)]
    copies = jax.tree.leaves(master)
    if len(copies) == len(narrow):  # A sync can leave copies of float32 parameters too.
        return copies
    slots = jax.tree.leaves(master, is_leaf=lambda x: x is None)
    if len(slots) == layout.treedef.num_leaves:  # A frozen parameter has no copy.
        return [slots[i] for i in layout.positions]
    if sum(narrow) != len(copies):
        raise ValueError(
            f"params has {sum(narrow)} narrow leaves but state has {len(copies)} master copies. "
            "Pass the parameters that this state trains."
        )
    remaining = iter(copies)
    return [next(remaining) if has_copy else None for has_copy in narrow]


def _is_float32(leaf: jax.Array) -> bool:
    return jax.typeof(leaf).dtype == jnp.float32


def _remainder(value: jax.Array, old: jax.Array | None) -> jax.Array:
    dtype = value.dtype if old is None or is_narrow(value) else split.PARAMETERS[old.dtype]
    return split.remainder_of(jnp.asarray(value, jnp.float32), saturating_cast(value, dtype))


def sync_master_weights(state: T, params: PyTree) -> T:
    """Returns `state` with its master weights taken from `params`.

    Call it after loading float32 weights into a run with 16-bit parameters, to keep the digits that
    those parameters lack. With `master_bits=16` there is nothing to sync.

    It also creates master weights that are missing, as when a float32 run resumes with 16-bit
    parameters. Each narrow leaf of `params` gets one. If there is no narrow leaf and `state` has no
    master weights, every float32 leaf gets one, so do not call it for a run that stays in float32.

    Args:
      state: An optimizer state from `with_loss_scale`.
      params: The newly loaded parameters. If you pass them in float32, go on to train with their
        rounded values.

    Examples:
      >>> import jax.numpy as jnp
      >>> import optax
      >>> import jmp_scale as jms
      >>> loaded = jnp.array(1.001)
      >>> params = loaded.astype(jnp.bfloat16)
      >>> state = jms.with_loss_scale(optax.sgd(0.1)).init(params)
      >>> state = jms.sync_master_weights(state, loaded)
      >>> float(params), round(float(jms.master_weights(state, params)), 6)
      (1.0, 1.001)
    """
    return synced(state, params, adds_copies=True)


def synced(state: T, params: PyTree, *, adds_copies: bool) -> T:
    def sync(guard: LossScaleState) -> LossScaleState:
        if is_bare(guard) or isinstance(guard.master, Master16):
            return guard
        given = unbox(params)
        layout = Layout.of(given)
        leaves = layout.take(given)
        copies, has_remainders = copies_in(guard.master, layout), isinstance(guard.master, Master24)
        everywhere = guard.master is None and not any(map(is_narrow, leaves))
        for i, (name, new, old) in enumerate(zip(layout.names, leaves, copies, strict=True)):
            if old is not None and jnp.shape(new) != old.shape:
                raise ValueError(f"params: {name!r} has shape {jnp.shape(new)}, not {old.shape}.")
            needs_one = is_narrow(new) or (everywhere and _is_float32(new))
            if old is not None or (adds_copies and needs_one):
                copies[i] = _remainder(new, old) if has_remainders else jnp.array(new, jnp.float32)
        if has_remainders:
            return guard._replace(master=with_copies(guard.master, copies, layout))
        has_copies = any(copy is not None for copy in copies)
        return guard._replace(master=layout.put(copies) if has_copies else None)

    return replace_guard(state, sync)
