"""Where each 8- and 4-bit recipe starts to pay, and its quantizer beside torchao's.

`python -m benchmarks.formats [speed] [torchao]`. The speeds are compiled, not run.
"""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import jmp_scale as jms
from benchmarks.harness import show
from jmp_scale._matmul.rounding import Operand
from jmp_scale._precision.recipes import PRESETS
from jmp_scale._targets.compilers import missing_compiler
from jmp_scale._targets.devices import TARGETS

WIDTHS, TOKENS, LAYERS = (512, 1024, 2048, 4096, 8192), 16384, 4
NATIVE_ON = {
    "float8": "h100",
    "float8_rowwise": "h100",
    "int8": "a100",
    "mxfp8": "b200",
    "nvfp4": "b200",
}


def loss(weights, x):
    """A stack of Llama's feed-forward blocks: a norm, a gated MLP and a residual."""

    def block(x, w):
        h = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    return jnp.mean(jax.lax.scan(block, x, weights)[0] ** 2)


def shapes(width, tokens=TOKENS):
    like, hidden = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32), width * 7 // 2
    into, back = like(LAYERS, width, hidden), like(LAYERS, hidden, width)
    return {"gate": into, "up": into, "down": back}, like(tokens, width)


@functools.cache
def estimated(name, width, target):
    gradient = jax.grad(jms.autocast(loss, f"mixed_{name}"))
    return jms.estimate(gradient, *shapes(width), target=target)


def speed(names=tuple(NATIVE_ON), widths=WIDTHS):
    if message := missing_compiler(TARGETS["h100"]):
        print(f"\nThe recipes' speeds are left out. {message}")
        return
    rows = []
    for name in names:
        target = NATIVE_ON[name]
        pairs = [[estimated(n, width, target) for n in (name, "bfloat16")] for width in widths]
        ratios = (f"{ours.seconds / plain.seconds:.2f}" for ours, plain in pairs)
        notes = {
            "its matmuls need the driver to compile": any(x.uncompiled_matmuls for x, _ in pairs),
            "WIDENED": any(x.widened for x, _ in pairs),
        }
        rows.append((name, target, *ratios, "; ".join(note for note in notes if notes[note])))
    title = f"Gradient of {LAYERS} gated MLPs on {TOKENS:,} tokens: time over bfloat16, by width"
    show(f"{title} (compiled, not run)", ("", "card", *map(str, widths), ""), rows)


def rounded(name, x):
    """The values that the recipe's forward input stands for, when the last axis is summed."""
    quantizer = PRESETS[name].forward.operands[0]
    scale = quantizer.scale(x, [1] if quantizer.group == "row" else [0, 1])
    blocks = quantizer.block_scales(x, scale, [1]) if quantizer.block_scale else None
    return Operand(quantizer.elements(x, scale, blocks), scale, blocks).exact()


def torchao_quantizers():
    """For each recipe, a function that rounds a tensor and widens it again."""
    import torch
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.prototype.quantized_training.int8 import quantize_int8_rowwise

    def rowwise(x):
        return hp_tensor_to_float8_dynamic(
            *(x, torch.float8_e4m3fn, LinearMMConfig()),
            scaling_granularity=ScalingGranularity.AXISWISE,
            axiswise_dim=-1,
            round_scales_to_power_of_2=True,
        ).to_original_precision()

    def int8(x):
        elements, scale = quantize_int8_rowwise(x)
        return elements * scale[:, None]

    def mxfp8(x):
        narrow = MXTensor.to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
        return narrow.dequantize(torch.float32)

    def nvfp4(x):
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)

    on_numpy = lambda fun: lambda x: fun(torch.from_numpy(x)).numpy()
    peers = {"float8_rowwise": rowwise, "int8": int8, "mxfp8": mxfp8, "nvfp4": nvfp4}
    return {name: on_numpy(fun) for name, fun in peers.items()}


def against_torchao():
    if missing := [name for name in ("torch", "torchao") if not importlib.util.find_spec(name)]:
        print(f"\ntorchao's quantizers are left out. Run: pip install {' '.join(missing)}")
        return
    rng, rows = np.random.default_rng(0), []
    normal = rng.standard_normal((1024, 1024), np.float32)
    inputs = {
        "normal": normal,
        "heavy tails": rng.standard_t(3, normal.shape).astype(np.float32),
        "uneven rows, at 1e-6": normal * np.exp(normal[:, :1]) * np.float32(1e-6),
    }
    for name, peer in torchao_quantizers().items():
        for kind, x in inputs.items():
            ours, theirs = np.asarray(jax.jit(rounded, static_argnums=0)(name, x)), peer(x)
            different = np.count_nonzero(~np.isclose(ours, theirs, rtol=1e-6, atol=0))
            errors = (np.linalg.norm(y - x) / np.linalg.norm(x) for y in (ours, theirs))
            rows.append((name, kind, different, *(f"{error:.4%}" for error in errors)))
    header = ("", "input", "elements that differ", "our error", "torchao's")
    show(f"Quantizers beside torchao's, on {normal.size:,} elements (run)", header, rows)


PARTS = {"speed": speed, "torchao": against_torchao}


def main(parts=PARTS):
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    if unknown := set(parts := parser.parse_args().parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {tuple(PARTS)}")
    main(parts or PARTS)
