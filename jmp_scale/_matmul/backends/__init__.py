"""Multiplying rounded operands. `reference` defines the values; the others only run faster."""

from collections.abc import Callable

import jax

from jmp_scale._matmul.backends import accelerator, cpu, reference

Backend = Callable[[reference.Multiplication, jax.Array, jax.Array], jax.Array]

# A platform that is not listed gets the accelerators' form, which is plain StableHLO.
BACKENDS: dict[str | None, Backend] = {None: accelerator.multiply, "cpu": cpu.multiply}
