"""Bytes kept for the backward pass, beside the temporary memory that XLA really plans."""

import jax

import jmp_scale as jms
from benchmarks import workloads
from benchmarks.harness import show


def main():
    work = workloads.transformer(width=256, layers=4, batch=8, context=128)
    cast = jms.get_policy("mixed_bfloat16").cast_to_compute
    modes = {
        "float32": work.loss,
        "whole-model cast to bfloat16": lambda params, batch: work.loss(cast(params), batch),
    }
    for dtype in ("bfloat16", "float16", "float8"):
        for level in ("elementwise", "matmuls"):
            modes[f"{dtype}, {level}"] = jms.autocast(work.loss, f"mixed_{dtype}", recompute=level)
    modes["bfloat16, off"] = jms.autocast(work.loss, "mixed_bfloat16", recompute="off")
    sizes = {}
    for name, loss in modes.items():
        compiled = jax.jit(jax.grad(loss)).lower(work.params, work.batch).compile()
        saved = jms.saved_bytes(loss, work.params, work.batch).total
        sizes[name] = saved, compiled.memory_analysis().temp_size_in_bytes
    saved32, temporary32 = sizes["float32"]
    rows = [
        (name, saved / 2**20, f"{saved / saved32:.2f}", temp / 2**20, f"{temp / temporary32:.2f}")
        for name, (saved, temp) in sizes.items()
    ]
    header = ("", "saved MiB", "over float32", "XLA temporary MiB", "over float32")
    show(f"Memory: {work.title}", header, rows)
