"""The guarded update: unscale, check, clip, then run the optimizer or skip it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scale._common.trees import PyTree, is_array, is_inexact, is_narrow, widen
from jmp_scale._scaling import master as masters
from jmp_scale._scaling.deferred import split_off_updates
from jmp_scale._scaling.leaves import Layout
from jmp_scale._scaling.lookup import CLIP_ACCUMULATED, instances
from jmp_scale._scaling.monitor import new_monitor, observe
from jmp_scale._scaling.norm import Shards, squared_norm
from jmp_scale._scaling.scales import LossScale, times, to_scale_state
from jmp_scale._scaling.state import (
    BareLink,
    ClippingLink,
    LossScaleState,
    find_fault,
    new_tally,
    no_fault,
    record_step,
)

Leaves = list[Any]


def cast_like(new: PyTree, old: PyTree) -> PyTree:
    """Gives each array its old dtype, without a weak type, so that a step is traced once."""

    def cast(x: Any, like: Any) -> Any:
        if not (is_array(like) or isinstance(like, bool | int | float)):
            return x
        is_key = jnp.issubdtype(dtype := jax.typeof(like).dtype, jax.dtypes.extended)
        return x if is_key else lax.convert_element_type(x, dtype)

    return jax.tree.map(cast, new, old)


def _no_change(like: jax.Array) -> jax.Array:
    # Adding -0.0 keeps every value's bits. Adding 0.0 would change a parameter of -0.0.
    return -jnp.zeros_like(like)


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """The settings and methods behind the transformation that `with_loss_scale` returns."""

    inner: optax.GradientTransformationExtraArgs | None
    loss_scale: LossScale
    max_norm: float | None
    axes: tuple[Hashable, ...]
    master_weights: bool
    skip_nonfinite: bool
    monitor: bool

    def init(self, params: PyTree) -> LossScaleState:
        layout = Layout.of(params)
        leaves, master = layout.take(params), None
        narrow = [n for n, leaf in zip(layout.names, leaves, strict=True) if is_narrow(leaf)]
        if narrow and self.master_weights:
            if self.inner is None:
                raise ValueError(
                    f"The parameter {narrow[0]!r} is narrower than float32 and needs a master "
                    "copy, which a bare link cannot keep. Wrap the optimizer instead: "
                    "with_loss_scale(optax.adamw(...)). Or pass master_weights=False."
                )
            master = layout.put([masters.copy_of(leaf) for leaf in leaves])
            leaves = [widen(leaf) for leaf in leaves]
        inner_state: Any
        if self.inner is None:
            inner_state = BareLink() if self.max_norm is None else ClippingLink()
        else:
            inner_state = self.inner.init(layout.put(leaves))
            inner_state = cast_like(inner_state, inner_state)
        if instances(inner_state, LossScaleState):
            raise ValueError("inner already holds with_loss_scale. Use it once, outermost.")
        if self.max_norm is not None and instances(inner_state, optax.MultiStepsState):
            raise ValueError(CLIP_ACCUMULATED)
        scale = to_scale_state(self.loss_scale)
        monitor = new_monitor(layout.names) if self.monitor else None
        return LossScaleState(scale, new_tally(scale), no_fault(), inner_state, master, monitor)

    def update(
        self, updates: PyTree, state: LossScaleState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, LossScaleState]:
        return self.run(updates, state, params, extra_args, apply=False)

    def run(
        self, grads: PyTree, state: Any, params: PyTree, extra: dict[str, Any], *, apply: bool
    ) -> tuple[PyTree, LossScaleState]:
        """Returns the new parameters if `apply`, else the updates, with the new state."""
        if not isinstance(state, LossScaleState):
            raise TypeError(
                f"state must come from this transformation's init, got {type(state).__name__}. "
                "Convert a plain optimizer's state with jmp_scale.wrap_state."
            )
        layout = Layout.of(grads)
        overwrites = self.inner is not None and any(layout.overwrite)
        if params is None and (apply or overwrites or state.master is not None):
            raise ValueError("This update needs the parameters: tx.update(grads, state, params).")
        leaves = layout.take(grads)
        # Line searches take the gradient a second time, as `grad`.
        echoed = jax.tree.leaves(extra.get("grad"))
        echo = bool(echoed) and list(map(id, echoed)) == list(map(id, jax.tree.leaves(grads)))
        step = functools.partial(self._step, extra=extra, echo=echo) if extra else self._jitted
        held = None if params is None else layout.take(params)
        out, state = step(leaves, state, held, layout=layout, apply=apply)
        return layout.put(out, params if apply else grads), state

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        # Outside jit, a bare lax.cond would be compiled again on every call.
        step = functools.partial(self._step, extra={}, echo=False)
        return jax.jit(step, static_argnames=("layout", "apply"), inline=True)

    def _step(
        self,
        grads: Leaves,
        state: LossScaleState,
        params: Leaves | None,
        *,
        layout: Layout,
        apply: bool,
        extra: dict[str, Any],
        echo: bool,
    ) -> tuple[Leaves, LossScaleState]:
        grads = [jnp.asarray(g) for g in grads]
        params = None if params is None else [jnp.asarray(p) for p in params]
        inverse = 1 / state.scale.loss_scale
        shards = Shards.around(self.axes, grads, layout.names)
        # Values that are no gradients get a weight of 0: checked, but no part of the norm.
        sums = [
            squared_norm(times(g, 0.0) if overwrite else widen(g))
            for g, overwrite in zip(grads, layout.overwrite, strict=True)
        ]
        names = list(layout.names)
        if is_inexact(extra.get("value")):
            sums.append(squared_norm(times(extra["value"], 0.0)))
            names.append("value")
        # Unscaling the sums, and not the gradients, leaves the pass over them a plain dot product.
        squares = shards.stack(sums or [jnp.zeros((), jnp.float32)])
        squares = times(times(squares, inverse), inverse)
        norm = jnp.sqrt(shards.total(squares.sum()))
        finite = jnp.isfinite(norm)
        factor = inverse.astype(norm.dtype)
        if self.max_norm is not None:
            factor *= jnp.where(norm > self.max_norm, self.max_norm / norm, 1)
        if echo:
            extra = {**extra, "grad": layout.put([times(g, inverse) for g in grads])}

        def prepare() -> Leaves:
            pairs = zip(grads, layout.overwrite, strict=True)
            return [widen(g) if overwrite else times(g, factor) for g, overwrite in pairs]

        def optimize(ready: Leaves, inner_state: Any) -> tuple[Leaves, Any, Any]:
            return self._optimize(ready, inner_state, state.master, params, layout, apply, extra)

        def take() -> tuple[Leaves, Any, Any]:
            return optimize(prepare(), state.inner_state)

        def leave() -> tuple[Leaves, Any, Any]:
            kept = params if apply else list(map(_no_change, self._update_types(grads, params)))
            return kept or [], cast_like(state.inner_state, state.inner_state), state.master

        parts = None
        if self.skip_nonfinite and not apply and state.master is None:
            parts = split_off_updates(lambda *a: optimize(*a)[:2], prepare(), state.inner_state)
        if parts is None:
            out, inner, master = lax.cond(finite, take, leave) if self.skip_nonfinite else take()
        else:
            next_state, updates = parts
            inner, master = (
                lax.cond(finite, lambda: next_state(prepare()), lambda: leave()[1]),
                None,
            )
            out = [jnp.where(finite, u, _no_change(u)) for u in updates(inner)]
        fault = lax.cond(
            finite, lambda: state.fault, lambda: find_fault(shards.total(squares), names or [""])
        )
        monitor = state.monitor and observe(
            state.monitor, layout.names, grads, squares, finite, shards
        )
        state = state._replace(inner_state=inner, master=master, fault=fault, monitor=monitor)
        return out, record_step(state, finite, norm)

    def _update_types(self, grads: Leaves, params: Leaves | None) -> Leaves:
        """Arrays with the dtype, sharding and varying axes that the updates will have."""
        if params is None or self.inner is None:
            return [widen(g) for g in grads]
        with jax.numpy_dtype_promotion("standard"):
            return [widen(g) + widen(p) for g, p in zip(grads, params, strict=True)]

    def _optimize(
        self,
        grads: Leaves,
        inner_state: Any,
        master: Any,
        params: Leaves | None,
        layout: Layout,
        apply: bool,
        extra: dict[str, Any],
    ) -> tuple[Leaves, Any, Any]:
        """What a finite step does with its unscaled, clipped gradients."""
        flags = layout.overwrite
        copies: Leaves = [None] * len(grads) if master is None else layout.take(master)
        weights = params and [masters.weight(*pair) for pair in zip(params, copies, strict=True)]
        updates = grads
        if self.inner is not None:
            updates = [jnp.zeros_like(g) if o else g for g, o in zip(grads, flags, strict=True)]
            seen = None if weights is None else layout.put(weights)
            # Widened gradients may meet a narrow optimizer state, which strict promotion refuses.
            with jax.numpy_dtype_promotion("standard"):
                tree, new = self.inner.update(layout.put(updates), inner_state, seen, **extra)
            updates, inner_state = layout.take(tree), cast_like(new, inner_state)
        out = []
        for i, like in enumerate(self._update_types(grads, params)):
            update = updates[i].astype(like.dtype)
            overwrites = flags[i] and self.inner is not None
            if params and weights and (apply or overwrites or copies[i] is not None):
                exact = grads[i] if flags[i] else weights[i].astype(like.dtype) + update
                if copies[i] is None:
                    rounded = exact.astype(params[i].dtype)
                else:
                    copies[i] = exact.astype(jnp.float32)
                    rounded = masters.round_to(copies[i], params[i].dtype)
                update = rounded if apply else masters.delta(params[i], rounded, like.dtype)
            out.append(update)
        return out, inner_state, None if master is None else layout.put(copies)


def checked_max_norm(max_norm: Any) -> Any:
    if max_norm is None or isinstance(max_norm, jax.core.Tracer):
        return max_norm
    if isinstance(max_norm, str | bool) or not 0 < float(max_norm) <= math.inf:
        raise ValueError(f"max_norm must be positive, or None for no clipping, got {max_norm!r}.")
    return float(max_norm)


def as_axes(axis_name: Hashable | Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
