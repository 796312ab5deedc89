"""A model of a GPU's compiler: the temporary memory and the time that a program will take.

Element-wise work is fused into the kernel that reads it, so it has no buffer, and keeps its inputs
alive instead. Kernels run in the program's order. A loop's body is followed once.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmp_scale._jaxpr import primitives as p, walk
from jmp_scale._jaxpr.inline import inline
from jmp_scale._jaxpr.slices import Dataflow, needed_for
from jmp_scale._jaxpr.walk import Atom, Aval, Eqn, Jaxpr, Var, aval_of, is_var, opened
from jmp_scale._kernels.primitive import fused_p
from jmp_scale._kernels.schedule import Invocation, Mode, compute
from jmp_scale._matmul.ops import OPERATIONS
from jmp_scale._matmul.primitive import by_operand, matmul_p, replaced_equation

# An H100's rates, a second. Only their ratios count, and those are much the same on other cards.
_FLOPS, _BYTES, _HOST_BYTES = 989e12, 3.35e12, 50e9
_GAPS = 1.05  # The compiler cannot pack buffers without leaving gaps.
_FUSED = p.FUSIBLE | p.names("random_bits random_wrap random_unwrap broadcast zeros_like")
_SLOW = p.names("tanh erf erfc")
_VIEWS = p.names("reshape squeeze transpose copy name stop_gradient convert_element_type pvary")
_VIEWS |= p.names("sharding_constraint reshard layout_constraint")


@dataclasses.dataclass(eq=False)
class _Buffer:
    nbytes: float
    start: int
    end: int
    is_temporary: bool = True


@dataclasses.dataclass(eq=False)
class _Value:
    """An array.

    Attributes:
      elements: How many it has on one device.
      width: The bytes of each.
      reads: The buffers from which it is computed, with the bytes that this reads of each.
      copies: The buffers that hold it, by their bytes for each element. Its casts share them.
    """

    elements: float
    width: float
    reads: dict[_Buffer, float] = dataclasses.field(default_factory=dict)
    copies: dict[float, _Buffer] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The temporary bytes that are in use while each kernel runs, and the time of them all."""

    in_use: np.ndarray
    seconds: float

    @property
    def peak(self) -> int:
        return int(self.in_use.max(initial=0))

    def excess(self, budget: int) -> float:
        """How far it is over a budget. Unlike the peak, this falls if one of two peaks does."""
        over = np.maximum(self.in_use - budget, 0)
        return float(over.max(initial=0) + over.mean())


def _called_body(eqn: Eqn) -> Jaxpr | None:
    if walk.kind(eqn) not in p.CALLS:
        return None
    (body,) = walk.bodies(eqn)
    return None if body.constvars else body


@walk.per_jaxpr
def _flattened(jaxpr: Jaxpr) -> tuple[list[Eqn], list[Atom], dict[Var, list[Eqn]]]:
    eqns, renamed = inline(jaxpr.eqns, _called_body)
    results = renamed(jaxpr.outvars)
    eqns = needed_for(eqns, results)
    return eqns, results, Dataflow(eqns).consumers


@functools.lru_cache(maxsize=64)
def _blocks(call: Invocation, avals: tuple[Aval, ...]) -> Jaxpr:
    return opened(jax.make_jaxpr(functools.partial(compute, call=call))(*avals))


def _is_on_host(atom: Atom) -> bool:
    return getattr(atom.aval, "memory_space", None) == jax.memory.Space.Host


class _Timeline:
    """Follows a program, and notes when each buffer is first written and last read."""

    def __init__(self, share: Callable[[Aval], float]) -> None:
        self.share, self.buffers = share, list[_Buffer]()
        self.now, self.trips, self.seconds = 0, 1, 0.0

    def typed(self, atom: Atom) -> _Value:
        if not walk.nbytes(atom) or _is_on_host(atom):
            return _Value(0, 0)
        return _Value(walk.size(atom) * self.share(aval_of(atom)), aval_of(atom).dtype.itemsize)

    def allocate(self, value: _Value, width: float = 0, is_temporary: bool = True) -> _Value:
        """Gives a value a new buffer."""
        width = width or value.width
        buffer = _Buffer(value.elements * width, self.now, self.now, is_temporary)
        self.buffers.append(buffer)
        value.copies[width], value.reads = buffer, {buffer: buffer.nbytes}
        return value

    def launch(self, inputs: Iterable[_Value], written: float, flops: float = 0) -> None:
        reads = {buffer: count for x in inputs for buffer, count in x.reads.items()}
        for buffer in reads:
            buffer.end = self.now
        self.seconds += self.trips * max((sum(reads.values()) + written) / _BYTES, flops / _FLOPS)
        self.now += 1

    def stored(self, value: _Value, width: float = 0) -> _Value:
        """The value as a kernel reads it, from a buffer of its own."""
        width = min(width or value.width, value.width)
        if width not in value.copies:
            source = dataclasses.replace(value)
            self.allocate(value, width)
            if width < min(value.width, 4 * source.elements):  # Others still need it unrounded.
                value.reads = source.reads
            self.launch([source], value.elements * width)
        buffer = value.copies[width]
        return _Value(value.elements, width, {buffer: buffer.nbytes}, {width: buffer})

    def body(
        self, jaxpr: Jaxpr, args: Sequence[_Value], finish: Callable[[int, _Value], None]
    ) -> list[_Value]:
        """Follows an open jaxpr. `finish` is called with each result as soon as it exists."""
        eqns, results, readers = _flattened(jaxpr)
        env = dict(zip(jaxpr.invars, args, strict=True))
        read = lambda atom: env[atom] if is_var(atom) and atom in env else _Value(0, 0)
        places = {v: i for i, v in enumerate(results) if is_var(v)}
        for eqn in eqns:
            env.update(zip(eqn.outvars, self.equation(eqn, [*map(read, eqn.invars)]), strict=True))
            for var in eqn.outvars:
                value = env[var]
                # XLA repeats fused work for each reader, unless it is slow or reads a lot.
                is_costly = sum(value.reads.values()) > 1.75 * value.elements * value.width
                is_costly |= walk.kind(eqn) in _SLOW
                if is_costly and len(readers.get(var, ())) > 1:
                    self.stored(value)
                if var in places:
                    finish(places[var], value)
        return list(map(read, results))

    def equation(self, eqn: Eqn, args: list[_Value]) -> list[_Value]:
        name, results = walk.kind(eqn), list(map(self.typed, eqn.outvars))
        if name in _VIEWS:
            return [dataclasses.replace(args[0], width=results[0].width)]
        if name in _FUSED:
            for value in results:
                for x in args:
                    part = min(1, value.elements / max(x.elements, 1))
                    for buffer, count in x.reads.items():
                        value.reads[buffer] = max(value.reads.get(buffer, 0), part * count)
            return results
        if name == "optimization_barrier":
            return list(map(self.stored, args))
        if name == p.SCAN:
            return self.scan(eqn, args, results)
        if eqn.primitive is fused_p and not eqn.params["call"].schedule.kernels:
            inner = _blocks(eqn.params["call"], tuple(map(aval_of, eqn.invars)))
            return self.body(inner, args, lambda *_: None)
        if name in p.BODY_PARAMS:
            return self.control_flow(eqn, args, results)
        return self.kernel(eqn, args, results)

    def kernel(self, eqn: Eqn, args: list[_Value], results: list[_Value]) -> list[_Value]:
        name, flops, width = walk.kind(eqn), 0.0, 0.0
        if eqn.primitive is matmul_p:
            spec, sides = eqn.params["spec"], by_operand(args, eqn.params["scaled"])
            args = [self.stored(x, spec.quantizer(i).bytes) for i, (x, *_) in enumerate(sides)]
            width, product = jnp.dtype(spec.product.result).itemsize, replaced_equation(eqn)
            flops = OPERATIONS[product.primitive.name].sizes(product).flops
        elif name in p.MATMULS:
            args, flops = list(map(self.stored, args)), OPERATIONS[name].sizes(eqn).flops
        elif eqn.primitive is fused_p:
            args, width, flops = self.attention(eqn, args)
        elif name == "device_put":
            moved = sum(map(walk.nbytes, filter(_is_on_host, (*eqn.invars, *eqn.outvars))))
            self.seconds += self.trips * moved / _HOST_BYTES
            args = list(map(self.stored, args))
        for value in results:
            self.allocate(value, min(width, value.width))
        self.launch(args, sum(sum(x.reads.values()) for x in results), flops)
        return results

    def attention(self, eqn: Eqn, args: list[_Value]) -> tuple[list[_Value], float, float]:
        """The operands of a flash kernel, the bytes of its results' elements, and its FLOPs."""
        call = eqn.params["call"]
        given = [self.stored(x, 2) for x in args[: call.saved]]
        rows = max(x.elements for x in given)
        keys = max(tiling.key.length for tiling in call.schedule.inputs if tiling.key)
        if call.mode is Mode.FORWARD:
            return given, 2, 2 * rows * keys
        cotangents = [self.stored(x, 2) for x in args[call.saved + len(call.live) :]]
        scratch = self.allocate(_Value(rows, 4))  # The queries' gradient is summed in float32.
        return [*given, *cotangents, scratch], 2, 5 * rows * keys

    def scan(self, eqn: Eqn, args: list[_Value], results: list[_Value]) -> list[_Value]:
        body, (_, carried, sliced) = walk.bodies(eqn)[0], walk.scan_inputs(eqn)
        inputs = list(map(self.stored, args))
        for value in results:
            self.allocate(value)
        self.launch([inputs[i] for i in carried], 0)
        given = list(inputs)
        for i, value in zip(carried, results, strict=False):
            given[i] = value
        for i in sliced:
            given[i] = self.typed(body.invars[i])
            given[i].reads = dict.fromkeys(inputs[i].reads, given[i].elements * given[i].width)

        # Going back over the layers, XLA copies each saved input out of its stack, and writes the
        # next cotangent beside the last.
        saved = {walk.size(body.invars[i]) for i in sliced}
        pairs = zip(carried, results, strict=False)
        streams = [x for i, x in pairs if walk.size(body.invars[i]) in saved]
        copies = [self.allocate(_Value(2 * x.elements, x.width)) for x in streams]

        def finish(place: int, value: _Value) -> None:
            """Writes to a carry or a stack. A matmul adds to a carry without a buffer between."""
            if place < len(carried) and results[place].copies[value.width] in value.reads:
                for buffer in value.reads:
                    if buffer.start == self.now - 1 and buffer.nbytes == value.elements * 4:
                        buffer.nbytes, value = 0, _Value(0, 0)
            self.launch([value], value.elements * value.width)

        before = self.trips
        self.trips *= walk.nominal(eqn.params["length"])
        self.body(body, given, finish)
        self.trips = before
        self.hold([*results, *copies, *(x for i, x in enumerate(inputs) if i not in carried)])
        return results

    def control_flow(self, eqn: Eqn, args: list[_Value], results: list[_Value]) -> list[_Value]:
        inputs = dict(zip(map(id, eqn.invars), map(self.stored, args), strict=True))
        for value in results:
            self.allocate(value)
        for body in walk.rewritable_bodies(eqn):
            given = [inputs[id(atom)] for atom in walk.body_operands(eqn, body)]
            self.body(opened(body), given, lambda _, value: self.launch([value], 0))
        self.hold([*inputs.values(), *results])
        return results

    def hold(self, values: Iterable[_Value]) -> None:
        for value in values:
            for buffer in value.reads:
                buffer.end = self.now
        self.now += 1


def _lent(results: Sequence[_Buffer], buffers: Sequence[_Buffer]) -> set[_Buffer]:
    """The buffers that XLA puts where a result will be written later, one at a time in each."""
    guests: dict[_Buffer, list[_Buffer]] = {x: [] for x in sorted(results, key=lambda x: x.nbytes)}
    least = max((x.nbytes for x in buffers), default=0) / 64
    for buffer in sorted((x for x in buffers if x.nbytes >= least), key=lambda x: -x.nbytes):
        for result, others in guests.items():
            is_free = buffer.nbytes <= result.nbytes and buffer.end < result.start
            if is_free and all(x.end < buffer.start or buffer.end < x.start for x in others):
                others.append(buffer)
                break
    return {buffer for others in guests.values() for buffer in others}


def measure(jaxpr: Jaxpr, share: Callable[[Aval], float], are_returned: bool) -> Footprint:
    """The footprint of a program.

    Args:
      jaxpr: The program.
      share: The part of an array that one device holds.
      are_returned: Whether its results are those of the compiled program, and so not temporary.
    """
    inner, line = opened(jaxpr), _Timeline(share)
    args = [line.allocate(line.typed(v), is_temporary=False) for v in inner.invars]
    results: list[_Buffer] = []
    line.body(inner, args, lambda _, value: results.extend(line.stored(value).reads))
    results = [buffer for buffer in results if buffer.is_temporary]
    for buffer in results:
        buffer.end, buffer.is_temporary = line.now, not are_returned
    temporary = [buffer for buffer in line.buffers if buffer.is_temporary]
    lent = _lent(results, temporary) if are_returned else set()
    changes = np.zeros(line.now + 2)
    for buffer in (x for x in temporary if x not in lent):
        changes[buffer.start] += buffer.nbytes
        changes[buffer.end + 1] -= buffer.nbytes
    return Footprint(_GAPS * changes.cumsum(), line.seconds)
