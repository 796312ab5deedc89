"""The matmuls in programs lowered for GPUs and TPUs, beside a hand-cast model's. Nothing is run."""

import math
import re

import jax
import jax.numpy as jnp

import jmp_scale as jms
from benchmarks import workloads
from benchmarks.harness import show

BYTES = {"f32": 4, "bf16": 2, "f16": 2}


def matmuls(fun, *args, platform="cuda"):
    """For each matmul, the (element type, size) of its left operand, right operand and result."""
    text = jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    lines = [line for line in text.splitlines() if re.search(r"hlo\.(dot_gen|convol)", line)]
    tensors = (re.findall(r"tensor<((?:\d+x)*)(\w+)>", line)[-3:] for line in lines)
    size = lambda shape: math.prod(map(int, shape.split("x")[:-1]))
    return [[(dtype, size(shape)) for shape, dtype in three] for three in tensors]


def main():
    rows = []
    for make in (workloads.transformer, workloads.mlp, workloads.resnet):
        work = make()
        modes = {
            "Flax dtype=bfloat16": workloads.with_flax_dtype(work.loss, jnp.bfloat16),
            "jmp_scale bfloat16": jms.autocast(work.loss, "mixed_bfloat16"),
        }
        for platform in ("cuda", "tpu"):
            for name, loss in modes.items():
                found = matmuls(jax.grad(loss), work.params, work.batch, platform=platform)
                wide = sum("f32" in (left[0], right[0]) for left, right, _ in found)
                written = sum(BYTES[dtype] * size for *_, (dtype, size) in found) / 2**20
                rows.append((make.__name__, platform, name, len(found), wide, written))
    show("Lowered programs", ("model", "for", "", "matmuls", "in float32", "MiB written"), rows)
