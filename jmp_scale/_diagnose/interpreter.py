"""Running a jaxpr one operation at a time, inside its loops and calls, under an observer."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._common.frames import is_users
from jmp_scale._diagnose.reference import in_float32
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.replay import bind
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Value, consts_of, is_var, opened, scopes
from jmp_scale._scaling.monitor import DEEPEST

_OWN_SCOPES = (FULL_PRECISION, "checkpoint", "rematted_computation")


def _scope(eqns: Sequence[Eqn]) -> str:
    # jnp.einsum opens a scope named for its subscripts, which is no layer.
    parts = (part for eqn in eqns for part in scopes(eqn))
    return "/".join(x for x in parts if x not in _OWN_SCOPES and "->" not in x)


def _user_line(eqn: Eqn) -> str | None:
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if is_users(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
        # Frames beyond this belong to whichever call first traced a cached function.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
    return None


@dataclasses.dataclass(frozen=True)
class Location:
    """An operation's place in a run.

    Attributes:
      eqns: Its equation, last, after those that enclose it.
      iterations: The index in each enclosing loop.
      depth: The index in each of those loops that is a scan over layers.
      stack: The path that the weights of the innermost such scan share.
      weight: The path of a weight that it reads.
    """

    eqns: tuple[Eqn, ...] = ()
    iterations: tuple[int, ...] = ()
    depth: tuple[int, ...] = ()
    stack: str = ""
    weight: str | None = None

    @property
    def eqn(self) -> Eqn:
        return self.eqns[-1]

    @functools.cached_property
    def scope(self) -> str:
        return _scope(self.eqns)

    @property
    def module(self) -> str:
        """The scope, or the weight where the scope does not tell layers apart."""
        # Equinox names scopes by class, and the modules that nnx.scan rebuilds open none.
        scans = [i for i, eqn in enumerate(self.eqns) if eqn.primitive.name == p.SCAN]
        own = _scope(self.eqns[scans[-1] + 1 :]) if scans else self.scope
        return self.weight if self.weight and (not own or "eqx." in own) else self.scope

    @functools.cached_property
    def line(self) -> str:
        return next(filter(None, map(_user_line, reversed(self.eqns))), "(no source line)")

    def at(self, eqn: Eqn) -> "Location":
        return Location((*self.eqns, eqn), self.iterations, self.depth, self.stack)

    def iteration(self, i: int, stack: str | None = None) -> "Location":
        """The inside of this loop on iteration `i`. A scan over layers has a `stack`."""
        if stack is None:
            return Location(self.eqns, (*self.iterations, i), self.depth, self.stack)
        return Location(self.eqns, (*self.iterations, i), (*self.depth, i), stack)

    def within(self, jaxpr: Jaxpr) -> Iterator["Location"]:
        """The location of every equation in `jaxpr` that an interpreter would reach."""
        for eqn in opened(jaxpr).eqns:
            yield (here := self.at(eqn))
            for body in walk.rewritable_bodies(eqn):
                yield from here.within(body)


class Tagged(NamedTuple):
    """A value, what the observer knows about it, and the path of the weight that it is, if any."""

    value: Value
    tag: Any = None
    weight: str | None = None


def _as_written(where: Location, values: list[Value]) -> list[Value]:
    return bind(where.eqn, values)


class Observer:
    """Watches an `Interpreter`. This base class notes nothing."""

    def tag(self, where: Location, inputs: list[Tagged], outputs: list[Value]) -> list[Any]:
        """Sees one operation, and returns a tag for each of its outputs."""
        return [None] * len(outputs)

    def merge(self, tags: list[Any]) -> Any:
        """The tag of an array that is stacked from values with these tags."""
        return None


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs a jaxpr eagerly. It frees each value after its last use, as a compiled program would.

    Attributes:
      observer: Sees each operation that has no body to enter.
      evaluate: Computes each such operation.
    """

    observer: Observer = dataclasses.field(default_factory=Observer)
    evaluate: Callable[[Location, list[Value]], list[Value]] = _as_written
    _stacks: dict[tuple[str, int], str] = dataclasses.field(default_factory=dict)

    @classmethod
    def in_float32(cls, observer: Observer | None = None) -> "Interpreter":
        """An interpreter that computes the float32 reference, whatever casts the program has."""
        return cls(observer or Observer(), lambda where, values: in_float32(where.eqn, values))

    def run(
        self, jaxpr: Jaxpr, args: Sequence[Tagged], where: Location | None = None
    ) -> list[Tagged]:
        inner, where = opened(jaxpr), where or Location()
        given = [*map(Tagged, consts_of(jaxpr)), *args]
        env = dict(zip([*inner.constvars, *inner.invars], given, strict=True))
        last_use: dict[walk.Var, Eqn | None] = {
            v: eqn for eqn in inner.eqns for v in eqn.invars if is_var(v)
        }
        last_use.update(dict.fromkeys(filter(is_var, inner.outvars)))

        def read(atom: Atom) -> Tagged:
            if isinstance(atom, Literal):
                return Tagged(np.asarray(atom.val, walk.aval_of(atom).dtype))
            return env[atom]

        for eqn in inner.eqns:
            with eqn.ctx.manager, jax.debug_nans(False), jax.debug_infs(False):
                outputs = self._equation(where.at(eqn), list(map(read, eqn.invars)))
            env.update((v, x) for v, x in zip(eqn.outvars, outputs, strict=True) if v in last_use)
            for var in {v for v in eqn.invars if is_var(v) and last_use[v] is eqn}:
                del env[var]
        return list(map(read, inner.outvars))

    def _equation(self, where: Location, inputs: list[Tagged]) -> list[Tagged]:
        eqn, name = where.eqn, walk.kind(where.eqn)
        if name == p.SCAN and eqn.params["length"]:
            return self._scan(where, inputs)
        if name == p.WHILE and not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return self._while(where, inputs)
        if name == p.COND and "branches_platforms" not in eqn.params:
            return self.run(eqn.params["branches"][int(inputs[0].value)], inputs[1:], where)
        if name in p.CALLS and name != p.SHARD_MAP:
            return self.run(walk.rewritable_bodies(eqn)[0], inputs, where)
        weight = next((x.weight for x in reversed(inputs) if x.weight), None)
        where = dataclasses.replace(where, weight=weight) if weight else where
        outputs = self.evaluate(where, [x.value for x in inputs])
        tags, moved = self.observer.tag(where, inputs, outputs), name in p.MOVES
        pairs = zip(outputs, tags, strict=True)
        return [Tagged(x, tag, inputs[0].weight if moved else None) for x, tag in pairs]

    def _stack_of(self, where: Location, consts: list[Tagged], xs: list[Tagged]) -> str | None:
        """If a scan takes other weights in each iteration, the path that they share."""
        body, length = opened(where.eqn.params["jaxpr"]), where.eqn.params["length"]
        indexed = [e.invars[0] for e in body.eqns if e.primitive.name == "dynamic_slice"]
        picked = [x for x, v in zip(consts, body.invars, strict=False) if v in indexed]
        paths = [x.weight.split("/") for x in (*xs, *picked) if x.weight is not None]
        # The backward scan need not read the weights, but it has the forward one's line.
        key = where.line, length
        if paths and length <= DEEPEST:
            shared = itertools.takewhile(lambda x: len(set(x)) == 1, zip(*paths, strict=False))
            self._stacks.setdefault(key, "/".join(parts[0] for parts in shared))
        return self._stacks.get(key)

    def _scan(self, where: Location, inputs: list[Tagged]) -> list[Tagged]:
        eqn, body = where.eqn, where.eqn.params["jaxpr"]
        consts, carry, xs = ([inputs[i] for i in part] for part in walk.scan_inputs(eqn))
        carried, stack = len(carry), self._stack_of(where, consts, xs)
        order, rows = range(eqn.params["length"]), {}
        for i in reversed(order) if eqn.params["reverse"] else order:
            sliced = [
                x._replace(value=jax.lax.dynamic_index_in_dim(x.value, i, 0, False)) for x in xs
            ]
            outputs = self.run(body, [*consts, *carry, *sliced], where.iteration(i, stack))
            carry, rows[i] = outputs[:carried], outputs[carried:]
        columns = zip(*(rows.pop(i) for i in order), strict=True)
        return carry + [
            Tagged(_stack([x.value for x in c]), self.observer.merge([x.tag for x in c]))
            for c in columns
        ]

    def _while(self, where: Location, inputs: list[Tagged]) -> list[Tagged]:
        params = where.eqn.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, i = inputs[second:], 0
        while self.run(params["cond_jaxpr"], [*inputs[:first], *carry], where.iteration(i))[
            0
        ].value:
            carry = self.run(
                params["body_jaxpr"], [*inputs[first:second], *carry], where.iteration(i)
            )
            i += 1
        return carry


def _stack(values: list[Value]) -> jax.Array:
    if jnp.issubdtype(values[0].dtype, jax.dtypes.extended):
        return jnp.stack(values)
    return jnp.asarray(np.stack(values))  # jnp.stack would compile anew for each length.
