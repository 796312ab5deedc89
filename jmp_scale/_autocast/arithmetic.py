"""Finding the matmuls that are arithmetic and not layers, whose meaning rounding changes."""

import math
from collections.abc import Container, Iterator

from jmp_scale._autocast import routers
from jmp_scale._autocast.origins import Leaf, Origins
from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.flat import CARRY, LINK, Flat, FlatValue, Path, Step
from jmp_scale._jaxpr.walk import Jaxpr, is_var

EXIT_TEST, SOLVE = "feeds a loop's exit test", "feeds a factorization or a solve"
POWER, CHOICE = "a power of a matrix", "feeds a discrete choice"
_SOLVERS = frozenset(
    [
        "cholesky",
        "lu",
        "eigh",
        "eig",
        "qr",
        "geqrf",
        "svd",
        "schur",
        "hessenberg",
        "tridiagonal",
        "triangular_solve",
        "custom_linear_solve",
    ]
)
_KEEPS_POWERS = {LINK, "convert_element_type", "copy", "stop_gradient", "name", "pvary"}


def _matmuls(flat: Flat, nodes: set[FlatValue]) -> list[Step]:
    return [step for node in nodes for step in flat.writers[node] if step.name in p.MATMULS]


def _in_exit_tests(flat: Flat) -> Iterator[Step]:
    """A loop that runs to a tolerance may never reach it. One that stops on a token is safe."""
    for test, loop in flat.exits:

        def passes(step: Step, loop: Path = loop) -> bool:
            if step.path[: len(loop)] != loop or step.name in {*p.CHOICES, "is_finite"}:
                return False
            is_nan_test = step.name in ("eq", "ne") and step.inputs[0] is step.inputs[1]
            is_count = step.name in ("reduce_sum", "cumsum") and not walk.is_float(
                step.outputs[0].atom
            )
            return not is_nan_test and not is_count

        yield from filter(passes, _matmuls(flat, flat.before([test], passes)))


def _in_solves(flat: Flat, weights: Container[FlatValue]) -> Iterator[Step]:
    """A rounded Gram matrix is no longer positive definite."""
    passes = lambda step: step.name in {LINK, CARRY, *p.FUSIBLE, *p.REDUCTIONS}
    sources = lambda step: {flat.source(x) for x in step.inputs}
    given = (x for step in flat.steps if step.name in _SOLVERS for x in step.inputs)
    for step in _matmuls(flat, flat.before(given, passes)):
        is_square = len(set(step.outputs[0].shape[-2:])) == 1
        if is_square or sum(x in weights for x in sources(step)) != 1:
            yield step
            # As the first product in `F @ P @ F.T` is.
            inner = _matmuls(flat, flat.before(step.inputs, passes))
            yield from (each for each in inner if sources(each) & sources(step))


def _is_plain_product(step: Step) -> bool:
    """Whether this is `a @ b` for square matrices, or stacks of them."""
    a, b = (x.shape for x in step.inputs)
    (left, right), _ = step.path[-1].params["dimension_numbers"]
    is_square = min(len(a), len(b)) > 1 and len({*a[-2:], *b[-2:]}) == 1
    return is_square and (tuple(left), tuple(right)) == ((len(a) - 1,), (len(b) - 2,))


def _powers(flat: Flat) -> Iterator[Step]:
    """Each product doubles the error, and the terms of such a series often cancel."""
    bases: dict[FlatValue, FlatValue | None] = {}  # The matrix of which a value is a polynomial.
    patterns: set[FlatValue] = set()  # Made of indices alone, as the identity is.
    base = lambda x: None if x in patterns or math.prod(x.shape[-2:]) == 1 else bases.get(x, x)
    for step in (step for step in flat.steps if len(step.outputs) == 1 and step.name != CARRY):
        (result,), found = step.outputs, {base(x) for x in step.inputs} - {None}
        is_known = all(x in patterns or not is_var(x.atom) for x in step.inputs)
        if step.name == "iota" or (is_known and patterns.intersection(step.inputs)):
            patterns.add(result)
        elif step.name == p.DOT and len(found) == 1 and _is_plain_product(step):
            bases[result] = found.pop()
            yield step
        elif step.name in {*_KEEPS_POWERS, *p.SUMS, "mul", "div"} and len(found) == 1:
            bases[result] = found.pop()


def find(jaxpr: Jaxpr, origins: Origins) -> dict[Path, str]:
    """The reason for each such matmul of a program, whose inputs have these `origins`."""
    flat = Flat(jaxpr)
    pairs = zip(flat.inputs, origins, strict=True)
    weights = {node for node, x in pairs if isinstance(x, Leaf) and x.is_named}
    found = {
        POWER: _powers(flat),
        SOLVE: _in_solves(flat, weights),
        EXIT_TEST: _in_exit_tests(flat),
        CHOICE: routers.find(flat),
    }
    reasons = {step.path: reason for reason, steps in found.items() for step in steps}
    # A custom rule's matmuls cannot be paired with its function's, so they follow if those agree.
    matmuls = [step.path for step in flat.steps if step.name in p.MATMULS]
    for call in {path[:i] for path in reasons for i in range(1, len(path))}:
        if walk.kind(call[-1]) in p.CUSTOM_RULES:
            inside = {reasons.get(path, "") for path in matmuls if path[: len(call)] == call}
            reasons[call] = inside.pop() if len(inside) == 1 else ""
    return reasons
