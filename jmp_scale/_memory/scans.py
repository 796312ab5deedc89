"""Running a scan over layers with a bfloat16 carry, or as two nested loops."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.replay import Env
from jmp_scale._jaxpr.walk import Eqn, Jaxpr, Value, opened
from jmp_scale._memory.segments import cast


def inner_length(length: int) -> int:
    """The divisor of a length that is nearest below its square root, or 0 if that is 1."""
    divisors = (n for n in range(2, math.isqrt(length) + 1) if length % n == 0)
    return max(divisors, default=0)


def run(
    eqn: Eqn, body: Jaxpr, args: Sequence[Value], streams: Sequence[int], inner: int
) -> list[Value]:
    """Runs a scan with another body.

    Args:
      eqn: The scan.
      body: A closed jaxpr.
      args: The operands.
      streams: The positions among them of the float32 carries that are kept in bfloat16.
      inner: If it is not 0, only the carry before each so many trips is saved.
    """
    fixed, carried, sliced = ([args[i] for i in part] for part in walk.scan_inputs(eqn))
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    places = [i - len(fixed) for i in streams]

    def trip(carry: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        env = Env.of(body, [*fixed, *cast(carry, places, jnp.float32), *xs])
        env.run(opened(body).eqns)
        results = env.read(opened(body).outvars)
        return cast(results[: len(carry)], places, jnp.bfloat16), results[len(carry) :]

    carried = cast(carried, places, jnp.bfloat16)
    loop = functools.partial(lax.scan, trip, reverse=reverse, unroll=eqn.params["unroll"])
    if not inner:
        carry, stacks = loop(carried, sliced, length=length)
        return [*cast(carry, places, jnp.float32), *stacks]
    groups = [x.reshape(length // inner, inner, *x.shape[1:]) for x in sliced]
    group = jax.checkpoint(functools.partial(loop, length=inner), prevent_cse=False)
    carry, stacks = lax.scan(group, carried, groups, length=length // inner, reverse=reverse)
    return [*cast(carry, places, jnp.float32), *(x.reshape(length, *x.shape[2:]) for x in stacks)]
