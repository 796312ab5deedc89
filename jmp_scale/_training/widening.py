"""Calling a float32 loss on 16-bit parameters without a float32 copy of a scanned stack."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax

from jmp_scale._common.trees import PyTree, is_narrow, widen
from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.inline import inline
from jmp_scale._jaxpr.replay import Env, bind
from jmp_scale._jaxpr.staging import is_traceable, stage
from jmp_scale._jaxpr.walk import Eqn, Value, is_var, opened, scan_inputs

T = TypeVar("T")


def _scan_over_narrow(eqn: Eqn, args: list[Value], narrow: dict[int, jax.Array]) -> list[Value]:
    """Runs a scan with other operands at some positions, and widens each slice of those."""
    body = eqn.params["jaxpr"]

    def widening(*values: Value) -> list[Value]:
        env = Env.of(body, [widen(x) if i in narrow else x for i, x in enumerate(values)])
        env.run(opened(body).eqns)
        return env.read(opened(body).outvars)

    types = [
        aval.update(dtype=narrow[i].dtype) if i in narrow else aval
        for i, aval in enumerate(body.in_avals)
    ]
    operands = [narrow.get(i, x) for i, x in enumerate(args)]
    return bind(eqn, operands, jaxpr=jax.make_jaxpr(widening)(*types))


def widen_per_layer(loss_fn: Callable[..., T]) -> Callable[..., T]:
    """`loss_fn` on widened parameters, where a scan over layers widens one layer at a time.

    If the stack were widened before the scan, all of it and its gradient would be held in float32.
    """

    @functools.wraps(loss_fn, updated=())
    def wrapped(params: PyTree, *args: PyTree) -> T:
        staged = stage(loss_fn, (jax.tree.map(widen, params), *args), {})
        jaxpr, env = opened(staged.jaxpr), Env.of(staged.jaxpr, staged.inputs)
        # The parameters' arrays are the jaxpr's first inputs.
        arrays = filter(is_traceable, jax.tree.leaves(params))
        originals = {v: x for v, x in zip(jaxpr.invars, arrays, strict=False) if is_narrow(x)}

        def apply(eqn: Eqn, values: list[Value]) -> list[Value]:
            sliced = scan_inputs(eqn)[2] if eqn.primitive.name == p.SCAN else ()
            stacks = {i: v for i, v in enumerate(eqn.invars) if i in sliced and is_var(v)}
            narrow = {i: originals[v] for i, v in stacks.items() if v in originals}
            return _scan_over_narrow(eqn, values, narrow) if narrow else bind(eqn, values)

        eqns, renamed = inline(jaxpr.eqns)
        env.run(eqns, apply)
        return staged.finish(env.read(renamed(jaxpr.outvars)))

    return wrapped
