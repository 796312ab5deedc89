"""`estimate`: what a function would cost on an accelerator, from its compiler."""

import contextlib
import dataclasses
import numbers
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import jax

from jmp_scale._kernels.stand_in import standing_in
from jmp_scale._memory.sizes import Size, as_bytes
from jmp_scale._targets import compilers
from jmp_scale._targets.devices import Gpu, Target, Tpu, attached, named
from jmp_scale._targets.lowering import lower, mesh_of_arguments
from jmp_scale._targets.report import Estimate
from jmp_scale._targets.summary import summarize
from jmp_scale._targets.tpu import bytes_refused


class MemoryAnalysis(Protocol):
    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int


def planned_bytes(plan: MemoryAnalysis) -> int:
    """The arguments, results and temporary memory in a compiled function's `memory_analysis()`."""
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def estimate(
    fun: Callable[..., object],
    *args: object,
    target: str | None = None,
    donate_argnums: int | Sequence[int] = (),
    devices: int | None = None,
    memory: Size | None = None,
) -> Estimate:
    """Compiles `fun(*args)` for an accelerator, and reports what it would cost. Nothing is run.

    The accelerator need not be present: with `target="h100"`, any Linux machine that has the GPU
    compiler installed will do. The memory figures are the compiler's own plan. The time is a
    roofline, which assumes that every kernel reaches the device's published peak rates. A real step
    is slower, so use the time only to compare two programs.

    Args:
      fun: Any function that JAX can trace, such as a gradient or a whole training step.
      *args: Its arguments: pytrees of arrays or `jax.ShapeDtypeStruct`s, or NNX modules. Other
        values are static. A leaf with a `NamedSharding`, whose mesh may be an `AbstractMesh`, is
        sharded in the same way on the target. Any other leaf is replicated.
      target: `"a100"`, `"a100-40gb"`, `"h100"`, `"h200"`, `"b200"`, `"l4"`, `"l40s"`, `"t4"`,
        `"rtx4090"` or `"rtx5090"`, which need the extra `gpu-compiler`; `"v5e"`, `"v5p"`, `"v6e"`
        or `"tpu7x"`, which need `tpu-compiler`; or None for the attached device.
      donate_argnums: The arguments whose memory the results may reuse, as for `jax.jit`. Give them
        here even if `fun` is already jitted with them.
      devices: How many devices share the work. The default is the size of the arguments' mesh, or
        of the current mesh, or else 1. If there is no mesh, `fun` is traced under one with the
        single axis `"data"`.
      memory: The size of the card if it is not the usual one, in bytes or as a text such as
        `"48 GiB"`.

    Returns:
      An `Estimate` of the memory, memory traffic and time on one device, which lists the kernels,
      matmuls and collectives.

    Raises:
      ImportError: If the target's compiler is not installed.

    Examples:
      A matmul of two 4 MiB matrices, compiled for the attached device from their shapes alone:

      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jmp_scale as jms
      >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
      >>> report = jms.estimate(jnp.matmul, x, x)
      >>> report.peak_bytes // 2**20, report.fits
      (12, True)
      >>> report.flops == 2 * 1024**3
      True
      >>> report.matmuls[0].operands
      ('float32', 'float32')
    """
    return lowered_for(fun, args, target, donate_argnums, devices, memory)()


def lowered_for(
    fun: Callable[..., object],
    args: Sequence[object],
    target: str | None,
    donate_argnums: int | Sequence[int],
    devices: int | None = None,
    memory: Size | None = None,
    *,
    usable: int | None = None,
    may_recompute: bool = True,
) -> Callable[[], Estimate]:
    """The first half of `estimate`. The result compiles the program, and reports on it."""
    if not callable(fun):
        raise TypeError(f"fun must be a function, got {type(fun).__name__}.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError("estimate compiles a program of its own. Call it outside jit and grad.")
    if devices is not None and not (_is_integer(devices) and devices > 0):
        raise ValueError(f"devices must be a positive integer or None, got {devices!r}.")
    donated = _positions(donate_argnums, len(args))
    shape = mesh_of_arguments(args, devices)
    count = int(devices or 1) if shape is None else shape.size
    with compilers.offline():
        card = target_of(target)
        if memory is not None:
            card = dataclasses.replace(card, memory_bytes=as_bytes(memory))
        chosen, options = _devices_of(card, count)
        with contextlib.nullcontext() if target is None else _without_device(card):
            lowered = lower(fun, args, shape, chosen, donated)
    if not may_recompute:
        options = compilers.without_recomputing(options)
    return lambda: _compiled(lowered, options, card, count, usable or card.usable_bytes)


def _compiled(
    lowered: jax.stages.Lowered,
    options: compilers.Options,
    card: Target,
    count: int,
    usable: int | None,
) -> Estimate:
    with compilers.offline():
        try:
            compiled = lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            needed = bytes_refused(error)
            if needed is None:
                raise
            return Estimate(card.name, count, card.memory_bytes, needed, False, usable_bytes=usable)
        memory, analysis = compiled.memory_analysis(), compiled.cost_analysis()
    if memory is None:
        raise RuntimeError("This backend does not report its memory. Name a target instead.")
    return summarize(
        compiled.as_text() or "",
        card,
        devices=count,
        peak_bytes=planned_bytes(memory),
        temporary_bytes=memory.temp_size_in_bytes,
        analysis=analysis or {},
        usable_bytes=usable,
        host_bytes=memory.host_temp_size_in_bytes,
    )


@contextlib.contextmanager
def _without_device(target: Target) -> Iterator[None]:
    """Stands in for what it can of an absent device, and explains what still needs one."""
    kernels: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(target, Gpu):
        kernels = standing_in(target.capability)
    try:
        with kernels:
            yield
    except (RuntimeError, SystemError) as error:
        if isinstance(target, Gpu) and _asked_for_cudnn(error):
            raise ValueError(
                "fun calls cuDNN's attention through a reference that estimate cannot replace, so "
                f"it cannot be compiled for target={target.name!r}. Call it by its full name, "
                "jax.nn.dot_product_attention, and look that up inside fun: not in an import, a "
                "default argument or a functools.partial that is made beforehand."
            ) from error
        if "Unknown backend" in str(error):
            raise ValueError(
                f"fun needs a real device, so it cannot be compiled for target={target.name!r}. "
                "Take out host callbacks such as jax.debug.print, and calls that name a backend."
            ) from error
        raise


def _asked_for_cudnn(error: Exception) -> bool:
    """Whether JAX failed to load the library. The error itself may say nothing of that."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "check_cudnn_version" for frame, _ in frames)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(_is_integer(i) and -count <= i < count for i in given):
        raise ValueError(
            f"donate_argnums must be positions among the {count} arguments, got {argnums!r}."
        )
    return [i % count for i in given]


def target_of(target: str | None) -> Target:
    return attached(jax.local_devices()[0]) if target is None else named(target)


def _devices_of(card: Target, count: int) -> tuple[list[jax.Device], compilers.Options]:
    """That many devices of a kind, and the options for their compiler."""
    if not isinstance(card, Gpu | Tpu):
        if count > len(present := jax.devices()):
            raise ValueError(
                f"This needs {count} devices, but there are {len(present)}. Name a target, or "
                "use fewer devices."
            )
        return present[:count], {}
    message = compilers.missing_compiler(card)
    if message:
        raise ImportError(message)
    return compilers.compile_only_devices(card, count), compilers.compiler_options(card)
