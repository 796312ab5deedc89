"""Taking a library's attention apart into its forward and its backward kernel.

JAX offers each kernel only as one differentiable function. So its derivative is traced, and cut at
the two arrays that the forward kernel leaves to the backward one.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jmp_scale._jaxpr.inline import inline
from jmp_scale._jaxpr.replay import Env
from jmp_scale._jaxpr.slices import Dataflow, free_variables, needed_for
from jmp_scale._jaxpr.walk import Atom, Value, aval_of, is_var, opened


class SplitAttention:
    """The two passes of `attend(q, k, v, *others)`.

    Tracing raises a `NotImplementedError` if the library keeps anything but the result and a
    float32 log-sum-exp of `[batch, heads, queries]`.
    """

    def __init__(self, attend: Callable[..., Value], *args: Value) -> None:
        def both(cotangent: Value, *args: Value) -> list[Value]:
            result, pull_back = jax.vjp(attend, *args)
            return [*pull_back(cotangent), result, *jax.tree.leaves(pull_back)]

        self._args = args
        self._jaxpr = jax.make_jaxpr(both)(jax.eval_shape(attend, *args), *args)
        inner = opened(self._jaxpr)
        self._eqns, renamed = inline(inner.eqns)
        results = renamed(inner.outvars)
        self._gradients, saved = results[: len(args)], results[len(args) + 1 :]
        flow = Dataflow(self._eqns)
        _, q, _, v, *_ = inner.invars
        made = {x for x in saved if is_var(x) and {q, v} <= {*free_variables(flow.before([x]))}}
        self._kept = sorted(made, key=lambda x: -aval_of(x).ndim)
        types = [(aval_of(x).ndim, aval_of(x).dtype) for x in self._kept]
        if types != [(4, args[0].dtype), (3, jnp.float32)]:
            raise NotImplementedError("it does not keep just its result and its log-sum-exp")

    def _run(self, targets: Sequence[Atom], cotangent: Value, *kept: Value) -> list[Value]:
        env = Env.of(self._jaxpr, [cotangent, *self._args])
        known = self._kept[: len(kept)]
        env.write(known, kept)
        env.run(needed_for(self._eqns, targets, known))
        return env.read(targets)

    def forward(self) -> list[Value]:
        """The result, and its log-sum-exp."""
        return self._run(self._kept, None)

    def backward(self, result: Value, sums: Value, cotangent: Value) -> list[Value]:
        """The gradient of each argument."""
        reads = lambda x: free_variables(needed_for(self._eqns, [x], self._kept))
        if not all(opened(self._jaxpr).invars[0] in reads(x) for x in self._gradients):
            raise NotImplementedError("it gives no gradient for a bias of this shape")
        return self._run(self._gradients, cotangent, result, sums)
