"""Turning the wrapped optimizer's updates into new master weights and a step's results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jmp_scale._common.trees import PyTree, is_narrow, widen
from jmp_scale._precision.casts import saturating_cast
from jmp_scale._scaling.checks import wrong_shape
from jmp_scale._scaling.leaves import Layout, Leaves
from jmp_scale._scaling.state import NarrowMaster
from jmp_scale._scaling.storage import master as masters, split


class OptimizerState(NamedTuple):
    """The part of the state that a skipped step leaves alone.

    `Earlier.states` holds these, so pickles name this class and its module.
    """

    inner_state: PyTree
    master: PyTree


class Results(NamedTuple):
    """Builds a step's result for each leaf: the new parameter if `apply`, and else the update.

    `applied` and `skipped` are the two branches of a `cond`, so their results have the same types.
    """

    layout: Layout
    grads: Leaves  # Still scaled.
    params: Leaves  # Empty if the caller gave none.
    apply: bool
    bare: bool  # Whether `with_loss_scale` wraps no optimizer.
    per_example: bool  # Whether gradients have an axis over examples, if `params` cannot tell.
    master_bits: int

    def applied(
        self, grads: Leaves, updates: Leaves, weights: Leaves, master: PyTree
    ) -> tuple[Leaves, PyTree]:
        """The results of a step that is taken, and the state's new `master`."""
        results, copies = [], masters.copies_in(master, self.layout)
        for i, overwrite in enumerate(self.layout.overwrite):
            update = self._conform(i, updates[i])
            # Unless the new value is needed here, the caller adds the update to the parameter.
            is_needed = self.apply or copies[i] is not None or (overwrite and not self.bare)
            if not (is_needed or self._rounds_stochastically(i)):
                results.append(update)
                continue
            param = self.params[i]
            exact = grads[i] if overwrite else weights[i].astype(update.dtype) + update
            if self._rounds_stochastically(i):
                exact = exact.astype(jnp.float32)
                new, copies[i] = split.round_stochastically(
                    exact, param, copies[i], master.count, i
                )
                results.append(new)  # `finish` turns it into an update.
                continue
            if copies[i] is None:
                new = exact.astype(param.dtype)
            else:
                copies[i] = exact.astype(jnp.float32)
                new = saturating_cast(copies[i], param.dtype)
            results.append(new if self.apply else masters.delta(param, new, update.dtype))
        master = masters.with_copies(master, copies, self.layout)
        if isinstance(master, NarrowMaster):
            master = master._replace(count=master.count + 1)
        return results, master

    def skipped(self) -> Leaves:
        """The results of a step that is skipped."""
        if self.apply:
            return self.params
        zeros = []
        for i in range(len(self.grads)):
            like = self._like_update(i)
            if self._rounds_stochastically(i):
                like = like.astype(self.params[i].dtype)
            # Adding -0.0 keeps every value's bits. Adding 0.0 would change a parameter of -0.0.
            zeros.append(lax.full_like(like, -np.zeros((), like.dtype)))
        return zeros

    def finish(self, results: Leaves, *, applied: ArrayLike) -> Leaves:
        """Turns the results that left the `cond` into what the caller gets.

        A stochastically rounded parameter leaves the `cond` in 16 bits, and becomes an update only
        here. If the float32 updates left it, they would all be in memory at once.
        """
        if self.apply:
            return results
        return [
            jnp.where(applied, masters.delta(self.params[i], x, jnp.float32), -0.0)
            if self._rounds_stochastically(i)
            else x
            for i, x in enumerate(results)
        ]

    def _rounds_stochastically(self, i: int) -> bool:
        return self.master_bits < 32 and is_narrow(self.params[i])

    def _conform(self, i: int, update: ArrayLike) -> jax.Array:
        """Gives the optimizer's update for leaf `i` the type that a skipped step's has."""
        like, name = self._like_update(i), self.layout.names[i]
        update = jnp.asarray(update, like.dtype)
        if update.shape == like.shape:
            return update
        if update.ndim > like.ndim:
            raise wrong_shape(name, self.grads[i].shape, like.shape)
        if not self.params:
            raise ValueError(
                f"The optimizer gives {name!r} an update of another shape than its gradient, so it "
                "needs the parameters: tx.update(grads, state, params)."
            )
        return update + jnp.zeros_like(like)

    def _like_update(self, i: int) -> jax.Array:
        """An array with the shape, dtype, sharding and varying axes that update `i` will have."""
        grad = self.grads[i]
        if self.bare and not self.apply:
            return widen(grad)
        example_axes = grad.ndim - self.params[i].ndim if self.params else int(self.per_example)
        if example_axes:
            grad = grad.sum(tuple(range(example_axes)))
        if not self.params or self.bare or jax.typeof(self.params[i]) == jax.typeof(grad):
            return widen(grad)
        with jax.numpy_dtype_promotion("standard"):
            return widen(grad) + widen(self.params[i])
