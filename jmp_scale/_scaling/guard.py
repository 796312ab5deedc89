"""The guarded update. `Guard.run` is the whole step, in order."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jmp_scale._common.trees import PyTree, holds_equinox_module, is_inexact, is_narrow, widen
from jmp_scale._precision.frozen import refuse_training
from jmp_scale._scaling import branches, chains, checks, placeholders, stale
from jmp_scale._scaling.leaves import Layout, Leaves
from jmp_scale._scaling.lookup import takes_per_example_gradients
from jmp_scale._scaling.monitor import Monitoring, new_monitor, observe
from jmp_scale._scaling.norm import Shards
from jmp_scale._scaling.optimize import OptimizerState, Results
from jmp_scale._scaling.scales import LossScale, times, to_scale_state
from jmp_scale._scaling.state import (
    BareLink,
    ClippingLink,
    Fault,
    LossScaleState,
    earlier_of,
    find_fault,
    new_tally,
    no_fault,
    record_step,
    validate_stored,
    with_earlier,
    worst_leaf,
)
from jmp_scale._scaling.storage import master as masters, moments
from jmp_scale._scaling.storage.freezing import frozen_leaves
from jmp_scale._scaling.structure import (
    Padded,
    Update,
    keep_dtypes,
    matching_branches,
    without_weak_types,
)

# A GPU's host may wait for each conditional, but compile time is quadratic in the size of one.
MAX_LEAVES_IN_ONE_COND = 512

_Carry = tuple[Padded, Fault]


@dataclasses.dataclass(frozen=True, eq=False)
class Guard:
    """The settings and methods behind the transformation that `with_loss_scale` returns.

    A pickled transformation names this class, its fields, `init` and `update`.
    """

    inner: optax.GradientTransformationExtraArgs | None
    loss_scale: LossScale
    max_norm: float | None
    axes: tuple[Hashable, ...]
    master_weights: bool
    skip_nonfinite: bool
    monitor: Monitoring
    # A transformation from an older pickle lacks these, and reads the defaults from the class.
    master_bits: int = 32
    moment_bits: int = 32
    skip_above: float | None = None
    exact_moments: tuple[str, ...] = ()

    def init(self, params: PyTree) -> LossScaleState:
        refuse_training(params)
        state = self._new_state(params)
        return placeholders.noted_or_placed(self, params, state)

    def _new_state(self, params: PyTree) -> LossScaleState:
        layout = Layout.of(params)
        leaves, master = layout.take(params), None
        if self.master_bits < 32:
            checks.check_16_bit(layout, leaves, self.master_bits)
        has_master = self.master_bits < 32 or (self.master_weights and any(map(is_narrow, leaves)))
        if has_master and self.inner is None:
            checks.refuse_narrow_in_bare_link(layout, leaves)
        if has_master:
            frozen = frozen_leaves(self.inner, layout, leaves)
            trained = [None if i in frozen else leaf for i, leaf in enumerate(leaves)]
            master = masters.new_master(layout, trained, self.master_bits)
        if has_master or self.moment_bits < 32:
            leaves = [widen(leaf) for leaf in leaves]
        inner_state: PyTree
        if self.inner is None:
            inner_state = BareLink() if self.max_norm is None else ClippingLink()
        else:
            inner_state = self.inner.init(layout.put(leaves))
            inner_state = moments.quantize_new(
                without_weak_types(inner_state), self.moment_bits, self.exact_moments
            )
        checks.check_inner(inner_state, clips=self.max_norm is not None)
        scale = to_scale_state(self.loss_scale)
        stacks = leaves if self.monitor == "depths" else ()
        monitor = new_monitor(layout.names, stacks) if self.monitor else None
        return LossScaleState(scale, new_tally(scale), no_fault(), inner_state, master, monitor)

    def update(
        self, updates: PyTree, state: LossScaleState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, LossScaleState]:
        instead = chains.in_place_of_link.get()
        if instead and self.inner is None:
            return instead(self, updates, state)
        return self.run(updates, state, params, extra_args, apply=False)

    def run(
        self,
        grads: PyTree,
        state: LossScaleState,
        params: PyTree,
        extra_args: dict[str, Any],
        *,
        apply: bool,
    ) -> tuple[PyTree, LossScaleState]:
        """Takes a step. Returns the new parameters if `apply`, or else the updates, and the state.

        Do not put `jit` around this: it would freeze the Python values that the optimizer reads.
        """
        # 1. Check the arguments, and pick out their floating-point leaves.
        if isinstance(params, optax.LookaheadParams) and type(grads) is not type(params):
            grads = optax.LookaheadParams(grads, optax.tree.zeros_like(grads))
        layout = Layout.of(grads)
        scaled, param_leaves = self._checked_leaves(layout, grads, state, params, apply=apply)
        stale.check(grads, state.scale.loss_scale)
        per_example = param_leaves is None and takes_per_example_gradients(state.inner_state)
        results = Results(
            layout,
            scaled,
            param_leaves or [],
            apply,
            self.inner is None,
            per_example,
            self.master_bits,
        )

        # 2. Read the gradients once, for their global norm. It is finite only if they all are.
        measured, names = _leaves_to_measure(scaled, layout, extra_args.get("value"))
        shards = Shards.around(self.axes, measured, names)
        norm = _measure(measured, state.scale.loss_scale, self.max_norm, shards)
        good, too_large = norm.finite, None
        if self.skip_above is not None:
            too_large = norm.finite & (norm.value > self.skip_above)
            good = norm.finite & ~too_large
        if _are_same_arrays(extra_args.get("grad"), grads):  # A line search takes them twice.
            unscaled = layout.put([times(g, norm.unscale) for g in scaled])
            extra_args = {**extra_args, "grad": unscaled}

        # 3. A good step unscales and clips them, and runs the optimizer on the master weights.
        def optimize(scaled: Leaves, old: OptimizerState) -> tuple[Leaves, OptimizerState]:
            pairs = zip(scaled, layout.overwrite, strict=True)
            factor = norm.unscale_and_clip
            grads = [widen(g) if overwrite else times(g, factor) for g, overwrite in pairs]
            copies = masters.copies_in(old.master, layout)
            weights = param_leaves and list(map(masters.weight, param_leaves, copies))
            updates, inner_state = self._update_inner(
                layout, grads, old.inner_state, weights, param_leaves, extra_args
            )
            out, master = results.applied(grads, updates, weights or [], old.master)
            return out, OptimizerState(inner_state, master)

        # 4. Take that step, or skip it and note which leaf was at fault.
        fault_finder = functools.partial(_fault_finder, good, norm.scaled_squares, names, shards)
        out, (optimizer, fault) = self._run_or_skip(good, optimize, results, state, fault_finder)

        # 5. Record the step and adjust the scale, whether it was skipped or not.
        monitor = state.monitor
        if monitor is not None:
            monitor = observe(monitor, layout.names, scaled, norm.squares, good, shards)
        scale, tally = record_step(state.scale, state.tally, good, norm.value, too_large)
        inner_state, master = optimizer.newest
        new_state = LossScaleState(scale, tally, fault, inner_state, master, monitor)
        out = results.finish(out, applied=good if self.skip_nonfinite else True)
        if param_leaves and not apply and not results.bare and holds_equinox_module(params):
            # `eqx.apply_updates` does not cast the sum back, as optax's does.
            pairs = zip(out, param_leaves, strict=True)
            out = [x.astype(p.dtype) if is_narrow(p) else x for x, p in pairs]
        tree = layout.put(out, params if apply else grads)
        return tree, with_earlier(new_state, optimizer.earlier)

    def _checked_leaves(
        self, layout: Layout, grads: PyTree, state: LossScaleState, params: PyTree, *, apply: bool
    ) -> tuple[Leaves, Leaves | None]:
        """The leaves of the gradients, and those of the parameters if they were given."""
        bare, monitor = self.inner is None, bool(self.monitor)
        checks.check_state(state, bare=bare, master_weights=self.master_weights, monitor=monitor)
        checks.check_widths(state, self.master_bits, self.moment_bits)
        scaled = [jnp.asarray(g) for g in layout.take(grads)]
        if params is None:
            if apply or state.master is not None or (not bare and any(layout.overwrite)):
                raise ValueError(
                    "This update needs the parameters: tx.update(grads, state, params)."
                )
            return scaled, None
        param_leaves = [jnp.asarray(p) for p in layout.take(params)]
        checks.check_gradients(layout, scaled, param_leaves, clips=self.max_norm is not None)
        if self.master_weights:
            checks.check_master_copies(state, layout, param_leaves, self.inner)
        return scaled, param_leaves

    def _update_inner(
        self,
        layout: Layout,
        grads: Leaves,
        state: PyTree,
        weights: Leaves | None,
        params: Leaves | None,
        extra_args: dict[str, Any],
    ) -> tuple[Leaves, PyTree]:
        """Calls the wrapped optimizer, which sees `weights` in place of `params`."""
        inner = self.inner
        if inner is None:
            return grads, state
        pairs = zip(grads, layout.overwrite, strict=True)
        tree = layout.put([jnp.zeros_like(g) if overwrite else g for g, overwrite in pairs])
        if isinstance(tree, optax.LookaheadParams):  # Only its fast parameters have gradients.
            tree = tree.fast
        weight_tree = None if weights is None else layout.put(weights)
        # Without master weights, the optimizer's state was made in the parameters' own dtypes.
        stay_narrow = not self.master_weights and (params is None or any(map(is_narrow, params)))

        def update(old: PyTree) -> tuple[Leaves, PyTree]:
            # Widened gradients may meet a narrow optimizer state, which strict promotion refuses.
            with jax.numpy_dtype_promotion("standard"):
                updates, new = inner.update(tree, old, weight_tree, **extra_args)
            return layout.take(updates), keep_dtypes(new, old, stay_narrow=stay_narrow)

        if self.moment_bits == 32:
            return update(state)
        is_traced = any(isinstance(grad, jax.core.Tracer) for grad in grads)
        return moments.update_quantized(update, state, is_traced=is_traced)

    def _run_or_skip(
        self,
        good: jax.Array,
        optimize: Update,
        results: Results,
        state: LossScaleState,
        fault_finder: Callable[..., Callable[[], Fault]],
    ) -> tuple[Leaves, _Carry]:
        """Returns the step's results, the optimizer's next state, and the latest fault."""
        grads, inner_state = results.grads, without_weak_types(state.inner_state)
        old = Padded(OptimizerState(inner_state, state.master), earlier_of(state))

        # Outside jit the optimizer runs as plain Python, as it does when it is not wrapped.
        if not isinstance(good, jax.core.Tracer):
            validate_stored(state)
            if good or not self.skip_nonfinite:
                out, new = optimize(grads, old.in_use())
            else:
                out, new = results.skipped(), old.in_use()
            return out, (Padded(new, None), state.fault if good else fault_finder(hoist=False)())

        defer, split = not results.apply, len(grads) > MAX_LEAVES_IN_ONE_COND
        new_fault = fault_finder(hoist=self.skip_nonfinite and (defer or split))
        advance, keep = matching_branches(optimize, grads, old)
        if not self.skip_nonfinite:
            out, padded = advance(grads, old)
            return out, (padded, lax.cond(good, lambda: state.fault, new_fault))

        def take(grads: Leaves, carry: _Carry) -> tuple[Leaves, _Carry]:
            optimizer, fault = carry
            out, optimizer = advance(grads, optimizer)
            return out, (optimizer, fault)

        def skip(grads: Leaves, carry: _Carry) -> tuple[Leaves, _Carry]:
            optimizer, _ = carry
            return results.skipped(), (keep(optimizer), new_fault())

        return branches.cond(good, take, skip, grads, (old, state.fault), defer=defer, split=split)


def _leaves_to_measure(
    grads: Leaves, layout: Layout, value: jax.Array | None
) -> tuple[Leaves, list[str]]:
    """The arrays that must be finite, and their names.

    Flax's float8 state and the `value` argument are among them, but are not gradients. Multiplied
    by zero, they add nothing to the norm unless they are NaN or infinite.
    """
    pairs = zip(grads, layout.overwrite, strict=True)
    leaves, names = [times(g, 0.0) if overwrite else g for g, overwrite in pairs], [*layout.names]
    if value is not None and is_inexact(value):
        return [*leaves, times(value, 0.0)], [*names, "value"]
    return leaves or [jnp.zeros((), jnp.float32)], names or [""]


class _Norm(NamedTuple):
    """The gradients' global norm, and what follows from it."""

    scaled_squares: jax.Array  # Each leaf's squared norm on this shard.
    squares: jax.Array  # The same, unscaled.
    value: jax.Array
    finite: jax.Array
    unscale: jax.Array  # This and the next are factors to multiply the gradients by.
    unscale_and_clip: jax.Array


@functools.partial(jax.jit, static_argnames="shards", inline=True)
def _measure(leaves: Leaves, scale: jax.Array, max_norm: float | None, shards: Shards) -> _Norm:
    inverse = 1 / scale
    # Unscaling the sums, and not the gradients, leaves the pass over them a plain dot product.
    scaled_squares = shards.squared_norms(leaves)
    squares = times(times(scaled_squares, inverse), inverse)
    norm = jnp.sqrt(shards.total(squares.sum()))
    factor = inverse.astype(norm.dtype)
    if max_norm is not None:
        factor *= jnp.where(norm > max_norm, max_norm / norm, 1)
    return _Norm(scaled_squares, squares, norm, jnp.isfinite(norm), inverse, factor)


def _are_same_arrays(a: PyTree, b: PyTree) -> bool:
    ids = list(map(id, jax.tree.leaves(a)))
    return bool(ids) and ids == list(map(id, jax.tree.leaves(b)))


def _fault_finder(
    good: jax.Array, squares: jax.Array, names: list[str], shards: Shards, *, hoist: bool
) -> Callable[[], Fault]:
    """Returns the function with which the skipping branch finds the bad leaf.

    If `hoist`, the collective and the argmax are done now, outside the `cond`. XLA's GPU compiler
    fuses a `cond` with its neighbours if it holds only simple operations, and neither branch just
    returns its operands. That saves `tx.update` two passes over the parameters, because its caller
    adds the updates after the `cond`.
    """
    if not hoist:
        return lambda: find_fault(shards.total(squares), names)
    totals = shards.total_on_bad_step(good, squares)
    return functools.partial(find_fault, totals, names, worst_leaf(totals))
