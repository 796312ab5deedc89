"""Tracing and differentiating layers that are alike only once."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence

import jax

from jmp_scale._jaxpr import walk
from jmp_scale._jaxpr.replay import under
from jmp_scale._jaxpr.signatures import signature
from jmp_scale._jaxpr.walk import Eqn, Value
from jmp_scale._memory.segments import Apply, Segment


@dataclasses.dataclass(eq=False)
class SharedLayers:
    """The jitted function of each kind of layer.

    Attributes:
      has_names: Whether layers must also agree in their scopes, so that reports name them rightly.
    """

    has_names: bool
    functions: dict[Hashable, Callable[..., list[Value]]] = dataclasses.field(default_factory=dict)

    def run(
        self,
        segment: Segment,
        args: Sequence[Value],
        apply: Apply,
        plan: Hashable,
        run: Callable[[Segment, Sequence[Value], Apply], list[Value]],
    ) -> list[Value]:
        """Gives `run(segment, args, apply)`. Segments are alike if they and their `plan`s are."""
        scoped = [eqn for eqn in segment.eqns if walk.scopes(eqn)] or segment.eqns
        levels = zip(*(eqn.source_info.name_stack.stack for eqn in scoped), strict=False)
        prefix = list(itertools.takewhile(lambda level: len(set(level)) == 1, levels))

        def without_prefix(eqn: Eqn) -> Eqn:
            names = eqn.source_info.name_stack[len(prefix) :]
            return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))

        originals = {without_prefix(eqn): eqn for eqn in segment.eqns}
        names = tuple(map(walk.scopes, originals)) if self.has_names else ()
        key = signature(segment.eqns, segment.inputs, segment.outputs), plan, names

        def layer(*values: Value) -> list[Value]:
            copy = dataclasses.replace(segment, eqns=list(originals))
            return run(copy, values, lambda eqn, operands: apply(originals[eqn], operands))

        with under(scoped[0].source_info.name_stack[: len(prefix)]):
            return self.functions.setdefault(key, jax.jit(layer))(*args)
