"""Reading the scale, the masks and the biases off the steps from the scores to the logits."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._fusion import bands, skipping, terms, varying
from jmp_scale._fusion.axes import UnfusableError
from jmp_scale._fusion.bands import Band
from jmp_scale._fusion.bounds import Bounds, InputBounds, Spans, bounds
from jmp_scale._fusion.layouts import Layouts
from jmp_scale._fusion.program import Node, Program
from jmp_scale._fusion.terms import Term
from jmp_scale._jaxpr.walk import Value
from jmp_scale._kernels.flash import ABSORBING
from jmp_scale._kernels.masks import Mask

_MOVES = {"reshape", "squeeze", "broadcast_in_dim", "transpose"}
_COPIES = {"convert_element_type", "copy", "pvary", "sharding_constraint"}
Condition = tuple[Term, bool]  # A key is seen only where the term has this truth.


@dataclasses.dataclass(frozen=True)
class Logits:
    """`where(mask, cap * tanh(scale * scores / cap) + bias, fill)`.

    Attributes:
      band: The part of the mask that is known at trace time.
      scale: The factor of the scores.
      cap: Their soft limit, if they have one.
      lengths: The parts of the mask that keep the first keys of each example.
      rows: The parts that keep or hide whole queries.
      dense: The other parts.
      biases: The terms of the bias, each with its factor.
      fill: The logit of every masked key, or the node that has each one's if the scores are zero.
      may_absorb: Whether the bias may be so low that the scores are lost in it.
    """

    band: Band
    scale: float
    cap: float | None = None
    lengths: tuple[Condition, ...] = ()
    rows: tuple[Condition, ...] = ()
    dense: tuple[Condition, ...] = ()
    biases: tuple[tuple[Term, float], ...] = ()
    fill: float | Term = -math.inf
    may_absorb: bool = False

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return self.lengths + self.rows + self.dense

    @property
    def terms(self) -> list[Term]:
        """All that is computed at run time."""
        filled = [self.fill] if isinstance(self.fill, Term) else []
        return [*(term for term, _ in (*self.conditions, *self.biases)), *filled]

    def mask(self, program: Program, inputs: Sequence[Value]) -> Mask:
        def all_of(conditions: Sequence[Condition]) -> jax.Array | None:
            each = [(term.value(program, inputs) != 0) == truth for term, truth in conditions]
            return functools.reduce(operator.and_, each) if each else None

        first = all_of(self.lengths)
        lengths = None if first is None else first.sum((1, 2, 3), jnp.int32)
        return Mask(*self.band, all_of(self.dense), lengths, all_of(self.rows))

    def bias(self, program: Program, inputs: Sequence[Value]) -> jax.Array | None:
        each = [term.value(program, inputs).astype(jnp.float32) * n for term, n in self.biases]
        return functools.reduce(operator.add, each) if each else None


def only_moves(node: Node, source: Node) -> bool:
    is_float = jnp.issubdtype(node.aval.dtype, jnp.floating) and node.aval.dtype.itemsize > 1
    return node.name in _MOVES | _COPIES and is_float and node.aval.size == source.aval.size


@dataclasses.dataclass(frozen=True)
class LogitsReader:
    """A region, with the nodes from its scores to its logits."""

    program: Program
    path: Sequence[int]
    layouts: Layouts
    inputs: Mapping[int, InputBounds]

    def read(self) -> Logits:
        """Reads the steps themselves, as sampling their results could miss a clip."""
        band = self._hard_band()
        if band:
            found = self._steps(band)
            if not found.conditions and found.band == band:
                return dataclasses.replace(found, fill=-math.inf)
        return self._steps(self._whole)

    @property
    def _whole(self) -> Band:
        _, _, queries, keys = self.layouts.of_step(self.path[0]).shape
        return Band((queries, keys))

    def _bounds(self, node: int, spans: Spans, given: Mapping[int, Bounds] | None = None) -> Bounds:
        assumed = {self.path[0]: skipping.SCORE_BOUNDS, **(given or {})}
        return bounds(self.program, node, spans, assumed, self.inputs)

    def _fixed(self, node: int, band: Band) -> float | None:
        low, high = self._bounds(node, band.inside())
        return float(low.min()) if low.size and low.min() == high.max() else None

    def _term(self, *route: int) -> Term:
        return Term.of(self.program, route, self.layouts.of_step(route[-1]), self.path[:1])

    def _hard_band(self) -> Band | None:
        """A band outside which no key can get any weight, however it is masked."""
        logits = functools.partial(self._bounds, self.path[-1])
        band = bands.guess(self._whole.shape, lambda spans: logits(spans).high >= 0)
        if band == self._whole or band.has_empty_rows:
            return None
        floor = logits(band.inside()).low.min() - skipping.UNDERFLOW
        return band if (logits(band.outside()).high < floor).all() else None

    def _steps(self, band: Band) -> Logits:
        """Describes the logits inside the band."""
        found, nodes, selects = Logits(band, 1.0), self.program.nodes, []
        for source, step in zip(self.path, self.path[1:], strict=False):
            node = nodes[step]
            others, side = [i for i in node.args if i != source], node.args.index(source)
            if node.name == "mul" or (node.name, side) == ("div", 0):
                found = _times(found, self._fixed(others[0], band), node.name == "div")
            elif node.name == "add" or (node.name, side) == ("sub", 0):
                if self._fixed(others[0], band) != 0:
                    bias = self._term(others[0], step), 1.0 if node.name == "add" else -1.0
                    found = dataclasses.replace(found, biases=(*found.biases, bias))
            elif node.name == "select_n" and side and len(node.args) == 3:
                if self._fixed(node.args[0], band) != side - 1:
                    found = self._masked(found, (node.args[0], step), side == 2)
                    selects.append((step, others[1]))
            elif node.name == "tanh" and not (found.cap or found.biases):
                found = dataclasses.replace(found, cap=1.0)
            elif not only_moves(node, nodes[source]):
                raise UnfusableError(f"its scores go through {node.name}")
        lowest = sum(self._lowest(term.route[0], n, band) for term, n in found.biases)
        may_absorb = not lowest > ABSORBING
        return dataclasses.replace(found, fill=self._fill(selects), may_absorb=may_absorb)

    def _lowest(self, node: int, factor: float, band: Band) -> float:
        return min(float((x * factor).min()) for x in self._bounds(node, band.inside()))

    def _masked(self, found: Logits, route: tuple[int, ...], wanted: bool) -> Logits:
        for part, truth in terms.conditions(self.program, route, wanted):
            probe = functools.partial(self._bounds, part[0])
            band, is_exact = bands.of_condition(found.band.shape, probe, truth)
            found = dataclasses.replace(found, band=found.band.within(band))
            if is_exact:
                continue
            condition = self._term(*part), truth
            _, by_head, by_query, by_key = condition[0].varies
            if not by_head and not by_key:
                found = dataclasses.replace(found, rows=(*found.rows, condition))
            elif not by_head and not by_query and self._keeps_first_keys(part[0], truth):
                found = dataclasses.replace(found, lengths=(*found.lengths, condition))
            else:
                found = dataclasses.replace(found, dense=(*found.dense, condition))
        return found

    def _keeps_first_keys(self, position: int, truth: bool) -> bool:
        """Whether a condition is `index < length`, in any spelling."""
        nodes, node = self.program.nodes, self.program.nodes[position]
        if node.name not in ("lt", "le", "gt", "ge") or not node.tiling.key:
            return False
        index, limit = node.args[:: 1 if node.name.startswith("l") == truth else -1]
        varies = varying.through(node, nodes[limit], varying.of_node(self.program, limit))
        rows, keys = self._whole.shape[0] - 1, np.arange(node.tiling.key.length)
        low, high = self._bounds(index, (Bounds.of(0, rows), Bounds.of(keys, keys)))
        is_rising = np.isfinite(low).all() and (low[1:] >= high[:-1]).all()
        return bool(is_rising) and not varies[node.tiling.key.index]

    def _fill(self, selects: Sequence[tuple[int, int]]) -> float | Term:
        """What masked keys get, from each step that masks and the node that it puts in."""
        spans, logits = self._whole.inside(), self.path[-1]
        each = [self._bounds(logits, spans, {at: self._bounds(x, spans)}) for at, x in selects]
        values = np.unique(each).tolist() or [-math.inf]
        return values[0] if len(values) == 1 else self._term(logits)


def _times(found: Logits, factor: float | None, is_divided: bool) -> Logits:
    if factor is None or not 0 < factor < math.inf:
        raise UnfusableError("its scale is not one fixed, positive number")
    factor = 1 / factor if is_divided else factor
    return dataclasses.replace(
        found,
        scale=found.scale * factor,
        cap=found.cap and found.cap * factor,
        biases=tuple((term, n * factor) for term, n in found.biases),
    )
