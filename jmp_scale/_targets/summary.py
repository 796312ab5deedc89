"""Turning a compiled program into an `Estimate`."""

import re
from collections.abc import Mapping

from jmp_scale._autocast.rules import FULL_PRECISION
from jmp_scale._jaxpr.primitives import BLOCK_SCALED_DOT
from jmp_scale._kernels.stand_in_calls import TARGET as STAND_IN
from jmp_scale._targets.devices import Target
from jmp_scale._targets.gpu import GpuReader
from jmp_scale._targets.hlo import Instruction, Module, bits
from jmp_scale._targets.lowering import requested_types, without_annotation
from jmp_scale._targets.products import HloProduct
from jmp_scale._targets.reader import Reader, payload
from jmp_scale._targets.report import Collective, CompiledMatmul, Estimate, Kernel
from jmp_scale._targets.schedule import Launch, schedule_of
from jmp_scale._targets.tpu import TpuReader

_READERS: Mapping[str, type[Reader]] = {"gpu": GpuReader, "tpu": TpuReader}


def summarize(
    text: str,
    target: Target,
    *,
    devices: int,
    peak_bytes: int,
    temporary_bytes: int,
    analysis: Mapping[str, float],
    usable_bytes: int | None = None,
    host_bytes: int = 0,
) -> Estimate:
    """Reads a program's HLO `text`. The rest is what its compiler said of it."""
    reader = _READERS.get(target.platform, Reader)(Module(text), target, devices)
    schedule = schedule_of(reader.module, reader.bytes_moved)
    kernels = [_kernel(reader, launch) for launch in schedule.launches if launch.counted]
    repeated = [kernel for kernel in kernels if ".remat" in kernel.name]  # XLA's name for a copy.
    seconds = None
    if target.rates:  # What waits on the host goes there and back, at best beside the kernels.
        on_device = sum(kernel.seconds or 0.0 for kernel in kernels)
        seconds = max(on_device, 2 * host_bytes / target.rates.host)
    return Estimate(
        target=target.name,
        devices=devices,
        memory_bytes=target.memory_bytes,
        peak_bytes=peak_bytes,
        fits=None if usable_bytes is None else peak_bytes <= usable_bytes,
        usable_bytes=usable_bytes,
        host_bytes=host_bytes,
        recomputed_flops=sum(kernel.flops for kernel in repeated),
        recomputed_kernels=len(repeated),
        temporary_bytes=temporary_bytes,
        bytes_moved=reader.total_bytes(schedule.launches, analysis),
        flops=sum(kernel.flops for kernel in kernels),
        seconds=seconds,
        kernels=tuple(sorted(kernels, key=lambda k: (k.seconds or 0, k.bytes_moved), reverse=True)),
        matmuls=tuple(
            _matmul(reader, product, launch.runs)
            for launch in schedule.launches
            for product in reader.products(launch.op)
        ),
        collectives=tuple(
            _collective(reader, op, launch.runs)
            for launch in schedule.launches
            for op in reader.collectives(launch.op)
        ),
        conditionals=schedule.conditionals,
        unknown_loops=schedule.unknown_loops,
        uncompiled_matmuls=sum(
            launch.op.call_target == BLOCK_SCALED_DOT for launch in schedule.launches
        ),
        uncompiled_attention=sum(
            launch.op.call_target.startswith(STAND_IN) for launch in schedule.launches
        ),
    )


def _operation(op: Instruction) -> str:
    name = re.sub(r"^jit\(\w*\)/?", "", without_annotation(op.op_name))
    name = re.sub(rf"\b{FULL_PRECISION}\b/?", "", name)  # Autocast marks what it leaves alone.
    return name or op.call_target or op.opcode


def _kernel(reader: Reader, launch: Launch) -> Kernel:
    op, runs, module = launch.op, launch.runs, reader.module
    # A fusion is named for its product, or else for the last thing in it that has a line.
    candidates = [*(p.op for p in reader.products(op)), op, *reversed(list(module.fused(op)))]
    main = next(filter(module.source, candidates), op)
    seconds = reader.seconds(op)
    return Kernel(
        name=op.name,
        operation=_operation(main),
        source=module.source(main),
        runs=runs,
        bytes_moved=runs * reader.bytes_moved(op),
        flops=runs * sum(flops for _, flops in reader.work(op)),
        seconds=None if seconds is None else runs * seconds,
    )


def _matmul(reader: Reader, product: HloProduct, runs: int) -> CompiledMatmul:
    requested, arithmetic = requested_types(product.op), reader.arithmetic(product)
    return CompiledMatmul(
        kind=product.kind,
        operation=_operation(product.op),
        source=reader.module.source(product.op),
        requested=requested,
        operands=product.operands,
        result=product.op.results[0].dtype,
        arithmetic=arithmetic,
        widened=requested is not None and bits(arithmetic) > max(map(bits, requested)),
        runs=runs,
        flops=runs * product.flops,
    )


def _collective(reader: Reader, op: Instruction, runs: int) -> Collective:
    dtypes = sorted({array.dtype for x in op.operands for array in x.results})
    kind, source = op.opcode.removesuffix("-start"), reader.module.source(op)
    return Collective(kind, source, tuple(dtypes), runs, runs * payload(op))
