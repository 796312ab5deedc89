"""Finding the matmuls that choose experts or codes.

Rounding such a matmul sends a token to another expert. A layer that is sampled from, or whose
accuracy is reported, also feeds a choice. It must keep its format, so that a network gives the same
numbers when it acts and when it learns. The difference is that a router's choice is applied to the
router's own input, to what other layers make of that, or to a stack of weights.
"""

import math
from collections.abc import Iterator

from jmp_scale._jaxpr import primitives as p
from jmp_scale._jaxpr.flat import CARRY, LINK, Flat, FlatValue, Step
from jmp_scale._matmul.ops import dot

_MOST_CHOICES = 512  # More than any router has experts, and fewer than a vocabulary has words.
_MOST_SUMS = 2  # Its scores may have noise and a bias added. A longer chain is a residual stream.
_LOOKUPS = {p.GATHER, "dynamic_slice"}
_JOINS = {*p.MATMULS, *_LOOKUPS, "scatter", "scatter-add", "mul", "select_n", p.COND}


def _scores(flat: Flat, node: FlatValue, sums: int, seen: dict[FlatValue, int]) -> Iterator[Step]:
    """The matmuls that feed a value with no other matmul, and few sums, in between."""
    if sums <= seen.get(node, -1):
        return
    seen[node] = sums
    for step in flat.writers[node]:
        if step.name == p.DOT:
            yield step
        elif step.name in {LINK, *p.FUSIBLE, *p.REDUCTIONS}:
            is_sum = step.name in p.SUMS and sum(x.shape == node.shape for x in step.inputs) > 1
            for x in step.inputs:
                yield from _scores(flat, x, sums - is_sum, seen)


def _is_applied(flat: Flat, choice: Step, router: Step, side: int, count: int) -> bool:
    """Whether a choice among `count` meets the operand on this `side`, or a stack of weights."""
    weight = flat.source(router.inputs[1 - side])
    is_table = lambda step: step.name in _LOOKUPS and flat.source(step.inputs[0]) in flat.inputs
    keeps_choice = lambda step: step.name not in {CARRY, *p.MATMULS} and not is_table(step)
    chosen = flat.after(choice.outputs, keeps_choice)

    def bypasses(step: Step) -> bool:
        """Another head has one result for each row, or one for each choice. An expert has more."""
        if step.name == p.DOT and dot.sizes(step.path[-1])[0] == 1:
            rows = math.prod(router.outputs[0].shape) // count
            return math.prod(step.outputs[0].shape) not in (rows, rows * count) or any(
                x.shape[-2:] == (count, count) for x in step.inputs
            )
        return step.name != CARRY and chosen.isdisjoint(step.outputs)

    given = flat.before([router.inputs[side]], lambda step: step.name in {LINK, *p.FUSIBLE})
    rows = {x for x in given if math.prod(x.shape) >= math.prod(router.inputs[side].shape)}
    around = flat.after(rows, lambda step: step is not router and bypasses(step)) - chosen
    for step in {step for x in chosen for step in flat.readers[x] if step.name in _JOINS}:
        sources = [flat.source(x) for x in step.inputs if x not in chosen]
        is_stack = any(x in flat.inputs and len(x.shape) > 2 and count in x.shape for x in sources)
        is_picked = step.name in {*_LOOKUPS, *p.MATMULS} and (is_stack or weight in sources)
        if is_picked or step.name == p.COND or around.intersection(step.inputs):
            return True
    return False


def _is_returned(flat: Flat, choice: Step) -> bool:
    """Whether the top few are results, as gates or as indices, not just drawn from or counted."""
    ends = {CARRY, "argmax", *p.COMPARISONS, *p.MATMULS}
    values = flat.after(choice.outputs[:1], lambda step: step.name not in ends)
    indices = flat.after(choice.outputs[1:], lambda step: step.name in {LINK, *p.MOVES})
    return choice.name != "argmax" and not (values | indices).isdisjoint(flat.outputs)


def find(flat: Flat) -> Iterator[Step]:
    for choice in (step for step in flat.steps if step.name in p.CHOICES):
        keys = choice.inputs[: choice.path[-1].params.get("num_keys", 1)]
        for step in {each for x in keys for each in _scores(flat, x, _MOST_SUMS, {})}:
            sizes = dot.sizes(step.path[-1])
            # Either operand may be the weight. The nearest of some vectors is no layer's result.
            for side, count in enumerate((sizes.columns, sizes.rows)):
                is_weight = flat.source(step.inputs[1 - side]) in flat.inputs or side == 0
                if not is_weight or not 0 < count <= _MOST_CHOICES:
                    continue
                is_router = choice.name == "argmin" or _is_returned(flat, choice)
                if is_router or _is_applied(flat, choice, step, side, count):
                    yield step
