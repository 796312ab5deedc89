"""A function that is traced once, and whose parts can then be run separately."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import cond_p

from jmp_scale._jaxpr.inline import inline, jit_body
from jmp_scale._jaxpr.replay import Env
from jmp_scale._jaxpr.slices import Dataflow
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value, Var, is_var


def _body_over_leaves(eqn: Eqn) -> Jaxpr | None:
    """optax puts jit around some work on whole trees, which hides that the leaves are separate."""
    return jit_body(eqn) if len(eqn.outvars) > 1 else None


class Traced:
    """The equations of `fun(*args)`.

    Attributes:
      args: The variables of the arguments, in their structure.
      outputs: Those of the result.
      inputs: The value of each argument, and of whatever `fun` closes over.
      has_effects: Whether `fun` has side effects. If so, its parts must not be run separately.
    """

    def __init__(self, fun: Callable[..., Any], *args: Any) -> None:
        self._closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        jaxpr, (leaves, tree) = self._closed.jaxpr, jax.tree.flatten(args)
        self.inputs, self.has_effects = Env.of(self._closed, leaves), bool(jaxpr.effects)
        self.eqns, renamed = inline(jaxpr.eqns, _body_over_leaves)
        self.args = jax.tree.unflatten(tree, jaxpr.invars)
        self.outputs = jax.tree.unflatten(jax.tree.structure(shapes), renamed(jaxpr.outvars))
        self._flow = Dataflow(self.eqns)

    def ancestors(self, targets: Sequence[Atom], known: Collection[Var] = ()) -> list[Eqn]:
        """The equations that compute `targets` from the inputs and `known`, in order."""
        return self._flow.before(targets, known)

    def replay(
        self, eqns: Sequence[Eqn], targets: Sequence[Atom], known: Mapping[Var, Value]
    ) -> list[Value]:
        """Runs `eqns` on the `known` values, and returns those of `targets`."""
        env = Env(known)
        env.run(eqns)
        return env.read(targets)

    def cond(
        self, pred: jax.Array, if_true: Sequence[Atom], if_false: Sequence[Atom]
    ) -> list[Value]:
        """Computes `if_true` or `if_false` from the inputs, under one `cond`."""
        true = self.ancestors(if_true), if_true
        false = self.ancestors(if_false), if_false
        if any(a.aval != b.aval for a, b in zip(if_true, if_false, strict=True)):
            return lax.cond(
                pred,
                lambda: self.replay(*true, self.inputs),
                lambda: self.replay(*false, self.inputs),
            )
        # With nothing for lax.cond to check or reconcile, this spares tracing the branches again.
        atoms = (*if_true, *if_false, *(v for eqn in true[0] + false[0] for v in eqn.invars))
        read = list(dict.fromkeys(v for v in atoms if is_var(v) and v in self.inputs))

        def branch(eqns: list[Eqn], outputs: Sequence[Atom]) -> Jaxpr:
            jaxpr = self._closed.jaxpr.replace(
                constvars=[], invars=read, eqns=eqns, outvars=outputs
            )
            return self._closed.replace(jaxpr=jaxpr, consts=[])

        branches = branch(*false), branch(*true)
        return cond_p.bind(pred.astype(jnp.int32), *self.inputs.read(read), branches=branches)
