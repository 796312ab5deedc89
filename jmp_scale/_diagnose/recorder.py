"""Measuring the range of every value in a float32 run, by layer."""

import collections

import jax.numpy as jnp

from jmp_scale._common.trees import is_inexact
from jmp_scale._diagnose.interpreter import Interpreter, Location, Observer, Tagged
from jmp_scale._diagnose.program import TracedLoss
from jmp_scale._diagnose.ranges import Range, RangeCounter
from jmp_scale._diagnose.reference import Reference
from jmp_scale._jaxpr.primitives import MATMULS
from jmp_scale._jaxpr.walk import Value
from jmp_scale._matmul.primitive import by_operand, matmul_p, operands

# These only move, pick or cast values, so their results have no range of their own.
_NO_NEW_VALUES = frozenset(
    {"broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "split", "concatenate"}
    | {"select_n", "convert_element_type", "stop_gradient", "name"}
)


class _Recorder(Observer):
    """An observer whose tag is True for a cotangent."""

    def __init__(self) -> None:
        self.counters: dict[tuple[str, str, tuple[int, ...]], RangeCounter]
        self.counters = collections.defaultdict(RangeCounter)
        self.patterns: dict[str, None] = {}

    def merge(self, tags: list[bool | None]) -> bool:
        return any(tags)

    def _add(self, pattern: str, where: Location, kind: str, values: list[Value]) -> None:
        name = pattern or " at ".join(filter(None, (where.stack, where.line)))
        for value in filter(is_inexact, values):
            self.patterns[pattern] = None
            self.counters[name, kind, where.depth].add(value, ignore_masks=True)

    def tag(self, where: Location, inputs: list[Tagged], outputs: list[Value]) -> list[bool]:
        eqn, backward = where.eqn, self.merge([x.tag for x in inputs])
        if eqn.primitive is matmul_p:
            sides = by_operand(inputs, eqn.params["scaled"])
            values = operands([x.value for x in inputs], eqn.params["scaled"])
            inputs = [Tagged(v.exact(), s.tag) for v, (s, *_) in zip(values, sides, strict=True)]
        if eqn.primitive is matmul_p or eqn.primitive.name in MATMULS:
            seen = [x.value for x in inputs if bool(x.tag) == backward]
            self._add(where.module, where, "matmul gradient" if backward else "matmul input", seen)
        if eqn.primitive.name not in _NO_NEW_VALUES:
            pattern = where.module if where.depth else where.scope
            self._add(pattern, where, "gradient" if backward else "activation", outputs)
        return [backward] * len(outputs)


def record(program: TracedLoss) -> tuple[tuple[Range, ...], tuple[str, ...], Reference]:
    """Returns the ranges, the names that are patterns, and the float32 gradient."""
    recorder = _Recorder()
    # The loss scale is the first cotangent.
    inputs = [Tagged(jnp.float32(1), tag=True), *program.tagged_inputs()]
    _, *grads = Interpreter.in_float32(recorder).run(program.value_and_grad, inputs)
    order = {name: i for i, name in enumerate(dict.fromkeys(key[0] for key in recorder.counters))}
    keys = sorted(recorder.counters, key=lambda key: (order[key[0]], *key[1:]))
    rows = tuple(recorder.counters[key].result(*key) for key in keys)
    return rows, tuple(filter(None, recorder.patterns)), Reference([x.value for x in grads])
