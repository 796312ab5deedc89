"""Slicing a list of equations: what a value needs, and what depends on it."""

import collections
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import TypeVar

from jmp_scale._jaxpr.walk import Atom, Eqn, Var, is_var

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> set[T]:
    """The `starts`, and whatever any number of steps leads to from them."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


class Dataflow:
    """Equations in program order, indexed so that a slice costs only as much as it holds.

    Attributes:
      order: The position of each equation.
      producers: The equation that computes each variable.
    """

    def __init__(self, eqns: Sequence[Eqn]) -> None:
        self.order = {eqn: i for i, eqn in enumerate(eqns)}
        self.producers = {v: eqn for eqn in eqns for v in eqn.outvars}

    @functools.cached_property
    def consumers(self) -> dict[Var, list[Eqn]]:
        """The equations that read each variable."""
        found = collections.defaultdict(list)
        for eqn in self.order:
            for var in filter(is_var, eqn.invars):
                found[var].append(eqn)
        return dict(found)

    def in_order(self, eqns: Iterable[Eqn]) -> list[Eqn]:
        return sorted(eqns, key=self.order.__getitem__)

    def before(
        self, targets: Iterable[Atom], known: Container[Var] = (), also: Iterable[Eqn] = ()
    ) -> list[Eqn]:
        """The equations that the `targets`, and those in `also`, need if `known` are given."""

        def sources(atoms: Iterable[Atom]) -> list[Eqn]:
            unknown = (v for v in atoms if is_var(v) and v not in known)
            return [self.producers[v] for v in unknown if v in self.producers]

        return self.in_order(reachable([*sources(targets), *also], lambda e: sources(e.invars)))

    def after(self, variables: Iterable[Var], follows: Callable[[Var], bool]) -> list[Eqn]:
        """The equations that depend on `variables` through those for which `follows` is true."""

        def readers(read: Iterable[Var]) -> list[Eqn]:
            return [eqn for v in filter(follows, read) for eqn in self.consumers.get(v, ())]

        return self.in_order(reachable(readers(variables), lambda eqn: readers(eqn.outvars)))


def needed_for(
    eqns: Sequence[Eqn], targets: Iterable[Atom], known: Iterable[Var] = ()
) -> list[Eqn]:
    """The equations that have an effect, or that compute `targets` from `known` and the inputs."""
    return Dataflow(eqns).before(targets, set(known), also=(eqn for eqn in eqns if eqn.effects))


def split_dependent(eqns: Sequence[Eqn], variables: Iterable[Var]) -> tuple[list[Eqn], list[Eqn]]:
    """The equations that do not depend on `variables`, and those that do, each in order."""
    dependent = Dataflow(eqns).after(variables, lambda _: True)
    taken = set(dependent)
    return [eqn for eqn in eqns if eqn not in taken], dependent


def free_variables(eqns: Sequence[Eqn], results: Iterable[Atom] = ()) -> list[Var]:
    """The variables that the equations read, or that are among `results`, and none computes."""
    made = {v for eqn in eqns for v in eqn.outvars}
    read = (*(v for eqn in eqns for v in eqn.invars), *results)
    return list(dict.fromkeys(v for v in read if is_var(v) and v not in made))
