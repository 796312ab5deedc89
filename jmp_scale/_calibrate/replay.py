"""Tracing a program again in true float32, with `autocast`'s matmuls left to the caller."""

import functools
from collections.abc import Callable

from jax import lax

from jmp_scale._common.trees import widen
from jmp_scale._diagnose.reference import in_float32
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.replay import Env, scan_like, shard_map_like, while_like
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value
from jmp_scale._matmul.primitive import matmul_p

Multiply = Callable[[Eqn, list[Value]], list[Value]]


def evaluate(jaxpr: Jaxpr, multiply: Multiply, *args: Value) -> list[Value]:
    """Runs a program that is already differentiated, so custom derivative rules are dropped."""
    env = Env.of(jaxpr, list(map(widen, args)))
    env.run(walk.opened(jaxpr).eqns, functools.partial(_equation, multiply))
    return list(map(widen, env.read(walk.opened(jaxpr).outvars)))


def _equation(multiply: Multiply, eqn: Eqn, args: list[Value]) -> list[Value]:
    name = walk.kind(eqn)
    if eqn.primitive is matmul_p:
        return multiply(eqn, args)
    if name == "stop_gradient":  # An error passes through it like any other value.
        return args
    if name not in p.BODY_PARAMS:
        return in_float32(eqn, args)
    args = list(map(widen, args))
    bodies = [functools.partial(evaluate, x, multiply) for x in walk.rewritable_bodies(eqn)]
    if name == p.SCAN:
        return scan_like(eqn, bodies[0], args)
    if name == p.COND:
        return lax.switch(args[0], bodies, *args[1:])
    if name == p.WHILE:
        return while_like(eqn, bodies[0], bodies[1], args)
    if name == p.SHARD_MAP:
        return shard_map_like(eqn, bodies[0], args)
    return bodies[0](*args)
