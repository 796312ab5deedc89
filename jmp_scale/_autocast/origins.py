"""Where each value of a program comes from. These analyses run forwards from the arguments."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

import jax.numpy as jnp

from jmp_scale._common.trees import path_matches
from jmp_scale._jaxpr import patterns, primitives as p, walk
from jmp_scale._jaxpr.walk import Atom, Eqn, Jaxpr, Var, is_var, opened
from jmp_scale._matmul.primitive import holds_matmul


class Leaf(NamedTuple):
    """An array among the function's arguments, or a part or a rearrangement of one."""

    position: int
    path: str

    @property
    def is_named(self) -> bool:
        """Whether the path is a name. A bare index is more likely a batch's place in its tuple."""
        return bool(self.path) and not self.path.isdigit()


class Kind(enum.Enum):
    """What is known of a value that the function computes."""

    ACTIVATION = enum.auto()  # It depends on the result of a matmul.
    PROBABILITY = enum.auto()  # The result of a softmax, which is at most 1.
    LOGARITHM = enum.auto()  # Such as a log-probability, in which -1e9 may stand for a mask.
    DISCRETE = enum.auto()  # Made of masks, one-hots and indices.


CONSTANT: Final = "constant"  # One number that is written in the program, perhaps broadcast.
Origin = Leaf | Kind | Literal["constant"] | None  # None if nothing is known.
Origins = tuple[Origin, ...]

_KEEPS_DISCRETE = p.SUMS | p.REDUCTIONS | {"mul", "max", "min", "cumsum", "concatenate", "stack"}


@dataclasses.dataclass(frozen=True)
class Place:
    """What the program around an equation, or around a body, says about it.

    Attributes:
      scope: The named scopes around it, from the outermost jaxpr in.
      origins: Where each operand comes from.
      destinations: In a user's backward rule, the argument to whose gradient each result adds.
      arithmetic: Why its matmuls are no layers, or "". See `arithmetic.py`.
      near_softmax: For each result, its nearness to an exponential or a choice, which is what
        becomes of logits. See `uses.nearness`.
      feeds_loss: For each result, whether the loss depends on it. Empty if it depends on them all.
      is_backward: Whether this is a user's backward rule, which the loss scale reaches.
      number: How many matmuls come before it. An override can name a matmul by this, as `#3`.
      shares_number: Whether all the matmuls here have that number. They do in a function with a
        custom rule, because the rule's matmuls cannot be paired with the function's.
    """

    scope: tuple[str, ...]
    origins: Origins
    destinations: Origins = ()
    arithmetic: str = ""
    near_softmax: tuple[int, ...] = ()
    feeds_loss: tuple[bool, ...] = ()
    is_backward: bool = False
    number: int = 0
    shares_number: bool = False

    @classmethod
    def of_arguments(cls, paths: Sequence[str]) -> "Place":
        """The place at the top of a function whose array arguments have these paths."""
        return cls((), tuple(Leaf(*pair) for pair in enumerate(paths)))

    @property
    def escapes_loss_scale(self) -> bool:
        """Whether this may be a gradient that the forward pass computes, with no loss scale."""
        return bool(self.feeds_loss) and not any(self.feeds_loss)

    @property
    def paths(self) -> list[str]:
        return [x.path for x in (*self.origins, *self.destinations) if isinstance(x, Leaf)]

    @property
    def label(self) -> str:
        return f"#{self.number}"

    def matches(self, pattern: str) -> bool:
        paths = ("/".join(self.scope), *self.paths)
        return pattern == self.label or any(path_matches(pattern, path) for path in paths)


def look_up(found: dict[Var, Origin], atoms: Sequence[Atom]) -> Origins:
    return tuple(found.get(v) if is_var(v) else CONSTANT for v in atoms)


def has_one_number(eqn: Eqn) -> bool:
    """Whether all the matmuls in an equation share one number."""
    return walk.kind(eqn) in p.CUSTOM_RULES or walk.kind(eqn) not in p.BODY_PARAMS


def numbers_in(eqn: Eqn) -> int:
    """How many numbers the matmuls of an equation use up."""
    if has_one_number(eqn):
        return int(holds_matmul(eqn))
    return sum(map(numbers_in_body, walk.rewritable_bodies(eqn)))


@walk.per_jaxpr
def numbers_in_body(jaxpr: Jaxpr) -> int:
    return sum(map(numbers_in, opened(jaxpr).eqns))


def _is_discrete(eqn: Eqn, inputs: Origins) -> bool:
    name = walk.kind(eqn)
    if name == "convert_element_type":  # Narrower integers are pixels, or quantized weights.
        dtype = walk.aval_of(eqn.invars[0]).dtype
        is_index = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4
        return inputs[0] != CONSTANT and (is_index or dtype == jnp.bool_)
    if name == p.GATHER:
        return inputs[0] is Kind.DISCRETE
    if name == "select_n":  # As in a triangle of ones.
        return all(x in (Kind.DISCRETE, CONSTANT) for x in inputs[1:])
    if name not in _KEEPS_DISCRETE:
        return name == "iota"
    return Kind.DISCRETE in inputs and all(x in (Kind.DISCRETE, CONSTANT) for x in inputs)


def _origin_of(eqn: Eqn, inputs: Origins) -> Origin:
    name = walk.kind(eqn)
    if _is_discrete(eqn, inputs):
        return Kind.DISCRETE
    if name in p.MOVES:
        return inputs[0]
    if name == "log" or (name in p.SUMS and Kind.LOGARITHM in inputs):
        return Kind.LOGARITHM
    is_derived = any(isinstance(x, Kind) and x is not Kind.DISCRETE for x in inputs)
    return Kind.ACTIVATION if is_derived or holds_matmul(eqn) else None


def origins_in(jaxpr: Jaxpr, given: Origins) -> dict[Var, Origin]:
    """The origin of each variable, from those of the inputs."""
    found = dict(zip(opened(jaxpr).invars, given, strict=True))
    for eqn in opened(jaxpr).eqns:
        inputs = look_up(found, eqn.invars)
        if patterns.is_softmax(eqn, patterns.producers_in(jaxpr)):
            found[eqn.outvars[0]] = Kind.PROBABILITY
        elif walk.kind(eqn) in p.CALLS:
            (body,) = walk.rewritable_bodies(eqn)
            found.update(zip(eqn.outvars, result_origins(body, inputs), strict=True))
        else:
            found.update(dict.fromkeys(eqn.outvars, _origin_of(eqn, inputs)))
    return found


def result_origins(jaxpr: Jaxpr, given: Origins) -> Origins:
    return look_up(origins_in(jaxpr, given), opened(jaxpr).outvars)
