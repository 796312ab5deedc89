"""Measuring how much of a device's memory a step needs."""

from collections.abc import Mapping

import jax

from jmp_scale._targets.api import MemoryAnalysis, planned_bytes


def _bytes_used(report: Mapping[str, int], need: MemoryAnalysis | None) -> int:
    # A TPU reserves its programs' temporary memory, and does not count that as in use.
    reserved = report.get("bytes_reserved", 0)
    if need is None:
        peak = report.get("peak_bytes_in_use") or report["bytes_in_use"]
        return peak + max(reserved, report.get("peak_bytes_reserved", 0))
    results = need.output_size_in_bytes - need.alias_size_in_bytes
    return report["bytes_in_use"] + max(reserved, need.temp_size_in_bytes) + results


def memory_use(compiled: jax.stages.Compiled | None = None, budget: float | None = None) -> float:
    """Returns the share of the memory that a step needs, on the fullest local device.

    If the device reports its memory, the need is what is in use now, plus the step's temporary
    memory, plus those of its results that reuse no donated argument. Memory that the device has
    reserved for programs counts too. A CPU reports nothing, so there the need is that of the
    compiled step alone, and both arguments are required.

    Args:
      compiled: The step, from `jax.jit(step).lower(...).compile()`. With None, the result is the
        device's peak use so far.
      budget: The number of bytes that counts as full. The default is the device's own limit.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from jmp_scale import tuning
      >>> compiled = jax.jit(jnp.negative).lower(jnp.ones(1000)).compile()
      >>> round(tuning.memory_use(compiled, budget=16_000), 2)  # 4,000 bytes in, and 4,000 out.
      0.5
    """
    if budget is not None and not budget > 0:
        raise ValueError(f"budget must be a positive number of bytes, got {budget}.")
    need = compiled.memory_analysis() if compiled is not None else None
    reports = [r for d in jax.local_devices() if (r := d.memory_stats()) and r.get("bytes_limit")]
    if reports:
        return max(_bytes_used(r, need) / (budget or r["bytes_limit"]) for r in reports)
    if need is None or budget is None:
        raise ValueError(
            f"The {jax.default_backend()} backend reports no memory. Pass the compiled step and a "
            "budget in bytes."
        )
    return planned_bytes(need) / budget
