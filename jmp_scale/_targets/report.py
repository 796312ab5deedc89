"""What `estimate` returns."""

import collections
import dataclasses
from collections.abc import Sequence

from jmp_scale._common.report import Report, byte_size, printable, table
from jmp_scale._targets.devices import FRACTION, TARGETS, Gpu

_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a compiled program.

    Attributes:
      name: Its name in the compiled HLO.
      operation: The JAX operation that it mainly computes, with the scopes around it.
      source: The `file:line` of that operation in your code, if it has one.
      runs: How often it is launched, counting every iteration of a loop.
      bytes_moved: The bytes that it reads and writes, over all its runs.
      flops: The operations in its matmuls and convolutions, over all its runs.
      seconds: Its roofline time over all its runs, or None if the device's rates are unknown.
    """

    name: str
    operation: str
    source: str | None
    runs: int
    bytes_moved: int
    flops: int
    seconds: float | None


@dataclasses.dataclass(frozen=True)
class CompiledMatmul:
    """A matmul, a convolution or one pass of cuDNN's attention, as it was compiled.

    Attributes:
      kind: `"matmul"`, `"convolution"` or `"attention"`.
      operation: JAX's name for it, with the scopes around it.
      source: Its `file:line` in your code, if it has one.
      requested: The dtypes of its operands in the program that JAX gave to the compiler, or None if
        the compiler introduced the matmul.
      operands: The dtypes of the operands that the compiled kernel takes.
      result: The dtype of its result.
      arithmetic: The format in which the hardware multiplies, such as `"tf32"` or `"float8"`.
      widened: Whether that format is wider than both requested dtypes. If so, the narrow operands
        do not make the multiplication faster.
      runs: How often it runs, counting every iteration of a loop.
      flops: Its operations, over all its runs.
    """

    kind: str
    operation: str
    source: str | None
    requested: tuple[str, str] | None
    operands: tuple[str, str]
    result: str
    arithmetic: str
    widened: bool
    runs: int
    flops: int


@dataclasses.dataclass(frozen=True)
class Collective:
    """An exchange of data between devices.

    Attributes:
      kind: XLA's name for it, such as `"all-reduce"`.
      source: Its `file:line` in your code, if it has one.
      dtypes: The dtypes of what it sends.
      runs: How often it runs, counting every iteration of a loop.
      bytes: The larger of its input and its output on one device, over all its runs.
    """

    kind: str
    source: str | None
    dtypes: tuple[str, ...]
    runs: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Estimate(Report):
    """What `estimate` returns. Every figure is for one device, and is compiled, not measured.

    A TPU's compiler refuses a program that does not fit, and says only how much memory it needed.
    The figures that are then unknown are None.

    Attributes:
      target: The kind of device.
      devices: How many of them share the work.
      memory_bytes: The memory of each, or None if that is unknown.
      peak_bytes: The arguments, results and temporary memory. A donated argument counts once.
      fits: Whether `peak_bytes` is within `usable_bytes`.
      temporary_bytes: The memory that the program needs beyond its arguments and results.
      bytes_moved: The bytes that its kernels read and write.
      flops: The operations in its matmuls and convolutions.
      seconds: The roofline time, in which every kernel runs at the device's peak rates. It is None
        if those rates are unknown.
      kernels: The kernels that those totals count, costliest first.
      matmuls: Every matmul and convolution, in program order.
      collectives: Every exchange between devices, in program order.
      conditionals: How many conditionals the program has. The totals count the branch of each that
        moves the most bytes.
      unknown_loops: How many loops have no fixed length. The totals count one iteration of each.
      basis: The text "compiled, not run", so that a stored report says where its figures came from.
      uncompiled_matmuls: How many block-scaled matmuls there are that only NVIDIA's driver can
        compile. The totals count their operands, results and arithmetic, but not cuDNN's scratch
        memory or its reordering of their scales.
      uncompiled_attention: How many calls to cuDNN's attention were replaced by a stand-in, as they
        too need the driver. The totals count the same for them, and no scratch memory.
      usable_bytes: The part of `memory_bytes` that JAX can use.
      host_bytes: The temporary memory on the host. `seconds` is at least the time to move it there
        and back.
      recomputed_kernels: How many kernels XLA repeats by itself, to make the program fit.
      recomputed_flops: The part of `flops` that is in those.
    """

    target: str
    devices: int
    memory_bytes: int | None
    peak_bytes: int
    fits: bool | None
    temporary_bytes: int | None = None
    bytes_moved: int | None = None
    flops: int | None = None
    seconds: float | None = None
    kernels: tuple[Kernel, ...] = ()
    matmuls: tuple[CompiledMatmul, ...] = ()
    collectives: tuple[Collective, ...] = ()
    conditionals: int | None = None
    unknown_loops: int | None = None
    basis: str = "compiled, not run"
    uncompiled_matmuls: int = 0
    uncompiled_attention: int = 0
    usable_bytes: int | None = None
    host_bytes: int = 0
    recomputed_kernels: int = 0
    recomputed_flops: int = 0

    @property
    def widened(self) -> tuple[CompiledMatmul, ...]:
        """The matmuls and convolutions that run in a wider format than the program asked for."""
        return tuple(matmul for matmul in self.matmuls if matmul.widened)

    def __str__(self) -> str:
        parts = [self._summary(), self._kernels(), self._matmuls(), self._widened()]
        return "\n\n".join(filter(None, [*parts, self._collectives()]))

    def _summary(self) -> str:
        where = f"each of {self.devices} x {self.target}" if self.devices > 1 else self.target
        peak = f"Peak memory: {byte_size(self.peak_bytes)}"
        if self.usable_bytes is not None:
            verdict = "fits" if self.fits else "DOES NOT FIT"
            peak += f" of {byte_size(self.usable_bytes)}, so it {verdict}"
        lines = [f"For {printable(where)} ({self.basis})", peak]
        if self.usable_bytes and self.memory_bytes and self.usable_bytes < self.memory_bytes:
            how = (
                f"; {FRACTION} sets JAX's share"
                if isinstance(TARGETS.get(self.target), Gpu)
                else ""
            )
            lines.append(f"The device has {byte_size(self.memory_bytes)} in all{how}")
        if self.temporary_bytes is None or self.bytes_moved is None:
            return "\n".join([*lines, "The compiler stopped there, so there are no other figures."])
        launches = sum(kernel.runs for kernel in self.kernels)
        lines += [
            f"Temporary memory: {byte_size(self.temporary_bytes)}",
            f"Moved: {byte_size(self.bytes_moved)}; kernel launches: {launches}",
            f"Roofline time: {milliseconds(self.seconds) or 'unknown for this device'}",
        ]
        if self.host_bytes:
            lines.append(f"On the host: {byte_size(self.host_bytes)}, moved there and back")
        if self.recomputed_kernels:
            added = self.recomputed_flops / max((self.flops or 0) - self.recomputed_flops, 1)
            lines.append(
                f"To save memory, XLA repeats {self.recomputed_kernels} kernels by itself, which "
                f"adds {added:.0%} to the FLOPs. jmp_scale.fit may find a quicker plan"
            )
        if self.conditionals:
            lines.append(f"Conditionals: {self.conditionals}, counted by their costliest branch")
        if self.unknown_loops:
            lines.append(f"Loops of unknown length: {self.unknown_loops}, counted as one iteration")
        if self.uncompiled_matmuls:
            lines.append(
                f"Block-scaled matmuls: {self.uncompiled_matmuls}, which need NVIDIA's driver to "
                "compile, counted by their operands, results and arithmetic alone"
            )
        if self.uncompiled_attention:
            lines.append(
                f"Calls to cuDNN's attention: {self.uncompiled_attention}, counted without their "
                "scratch memory"
            )
        return "\n".join(lines)

    def _kernels(self) -> str:
        rows = [
            (milliseconds(k.seconds), byte_size(k.bytes_moved), k.runs, k.operation, k.source)
            for k in self.kernels[:_SHOWN]
        ]
        return _section("Costliest kernels", ("time", "moved", "runs", "operation", "source"), rows)

    def _matmuls(self) -> str:
        groups = collections.defaultdict(list)
        for m in self.matmuls:
            groups[m.kind, " x ".join(m.operands), m.result, m.arithmetic].append(m)
        total = sum(m.flops for m in self.matmuls) or 1
        rows = [
            (*types, len(group), f"{sum(m.flops for m in group) / total:.0%}")
            for types, group in groups.items()
        ]
        header = ("kind", "takes", "gives", "multiplies in", "count", "FLOPs")
        return _section("Matmuls and convolutions", header, rows)

    def _widened(self) -> str:
        rows = [
            (" x ".join(m.requested or ()), m.arithmetic, m.operation, m.source)
            for m in self.widened
        ]
        header = ("asked for", "multiplies in", "operation", "source")
        text = _section(f"Widened by the compiler: {len(rows)}", header, rows[:_SHOWN])
        return text + ("\n... and the rest, in .widened" if len(rows) > _SHOWN else "")

    def _collectives(self) -> str:
        groups = collections.defaultdict(list)
        for c in self.collectives:
            groups[c.kind, ", ".join(c.dtypes)].append(c)
        rows = [
            (*key, sum(c.runs for c in group), byte_size(sum(c.bytes for c in group)))
            for key, group in groups.items()
        ]
        return _section("Collectives", ("kind", "types", "runs", "size"), rows)


def milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{1000 * seconds:.4g} ms"


def _section(title: str, header: tuple[str, ...], rows: Sequence[tuple[object, ...]]) -> str:
    return f"{title}\n{table(header, rows)}" if rows else ""
