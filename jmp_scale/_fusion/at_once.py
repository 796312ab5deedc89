"""A loss that computes its gradients with its value, while it has each chunk of the logits.

The backward pass then only multiplies them by the loss's own cotangent. No matmul is repeated.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jmp_scale._common.trees import is_inexact
from jmp_scale._fusion.fused import Fusion
from jmp_scale._fusion.program import Program
from jmp_scale._jaxpr.derivatives import nonzero
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels import primitive
from jmp_scale._kernels.schedule import Mode, prepare
from jmp_scale._kernels.tiles import Span, Tile

_UNTILED = Tile(Span(0, 0), Span(0, 0))


@dataclasses.dataclass(frozen=True)
class LossAtOnce:
    """Runs a region and its linear tail, and gives the tail's results.

    Attributes:
      fusion: The region.
      tail: Takes the region's results and then its own operands. Its first result is the loss.
    """

    fusion: Fusion
    tail: Program

    def run(self, args: Sequence[Value], recompute: bool) -> list[Value]:
        count = len(self.fusion.inputs)
        inputs, others = self.fusion.operands(args[:count]), list(args[count:])
        loss = jax.custom_jvp(self._results)
        loss.defjvp(self._rule, symbolic_zeros=True)
        return loss(inputs, others)

    def _after(self, results: Sequence[Value], others: Sequence[Value]) -> list[Value]:
        return self.tail(_UNTILED, [*self.fusion.restored(results), *others])

    def _results(self, inputs: list[Value], others: list[Value]) -> list[Value]:
        return self._after(primitive.run(self.fusion.schedule, inputs, recompute=True), others)

    def _weights(self, others: Sequence[Value]) -> dict[int, Value]:
        """The loss's gradient in each of the region's results that it reads."""
        given, read = self.tail.inputs, self.tail.needed(self.tail.outputs[:1])
        zeros = [ad.zeros_like_aval(node.aval) for node in given[: len(self.fusion.dtypes)]]
        places = [i for i, x in enumerate(zeros) if i in read and is_inexact(x)]

        def loss(some: dict[int, Value]) -> Value:
            return self._after([some.get(i, x) for i, x in enumerate(zeros)], others)[0]

        return jax.grad(loss)({i: zeros[i] for i in places})

    def _rule(self, args: Value, tangents: Value) -> tuple[list[Value], list[Value]]:
        (inputs, others), schedule = args, self.fusion.schedule
        live, weights = primitive.live_tangents(schedule, tangents[0]), self._weights(others)
        saved, call = prepare(schedule, inputs)
        both = dataclasses.replace(call, mode=Mode.BOTH, live=tuple(live), inexact=tuple(weights))
        zeros = [ad.zeros_like_aval(jax.typeof(t)) for t in live.values()]
        found = primitive.fused_p.bind(*saved, *zeros, *weights.values(), call=both)
        results, grads = (
            self.fusion.restored(found[: len(call.schedule.outputs)]),
            found[-len(live) :],
        )
        # If another result is differentiated too, its part of the gradient is computed again.
        moved = nonzero([*primitive.push_forward(call, saved, results, live), *tangents[1]])
        count = len(results)
        outputs, changes = self._tail_jvp([*results, *others], moved)
        own = {i: t for i, t in moved.items() if i >= count}
        terms = [(g * t).sum(dtype=jnp.float32) for g, t in zip(grads, live.values(), strict=False)]
        rest = self._tail_jvp([*results, *others], own)[1][0]
        return outputs, [
            functools.reduce(operator.add, terms, rest).astype(rest.dtype),
            *changes[1:],
        ]

    def _tail_jvp(self, args: list[Value], tangents: dict[int, Value]) -> tuple[Value, Value]:
        run = lambda some: self.tail(_UNTILED, [some.get(i, x) for i, x in enumerate(args)])
        live = {i: t for i, t in tangents.items() if is_inexact(args[i])}
        return jax.jvp(run, [{i: args[i] for i in live}], [live])
