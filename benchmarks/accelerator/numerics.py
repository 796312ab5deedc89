"""Matmuls, convolutions, the guard and the recipes, against exact answers."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms
from benchmarks import formats
from benchmarks.accelerator.checks import ROUNDS, distance, verdict
from benchmarks.accelerator.estimates import show_estimates
from benchmarks.compiled import via_update
from benchmarks.harness import interleave, on_accelerator, show, spread
from jmp_scale._precision.formats import is_emulated
from jmp_scale._precision.recipes import format_name

# The most that a product of normal numbers may be off by.
RECIPE_LIMITS = {"float8": 0.07, "float8_rowwise": 0.05, "int8": 0.02, "mxfp8": 0.05, "nvfp4": 0.25}


def products(matmul, x, w, g):
    y, pull_back = jax.vjp(matmul, x, w)
    return y, *pull_back(g)


def matmul_errors():
    """A matmul's three products, against NumPy's in float64."""
    x, w, g = np.random.default_rng(0).standard_normal((3, 256, 256)).astype(np.float32)
    for name, policy, options, size, limit in (
        ("bfloat16", "mixed_bfloat16", {}, 1.0, 2**-7),
        ("float16", "mixed_float16", {}, 1.0, 2**-10),
        ("scaled float16, at 1e-12", "mixed_float16", {"per_matmul_scale": True}, 1e-12, 2**-10),
        ("scaled float16, at 1e12", "mixed_float16", {"per_matmul_scale": True}, 1e12, 2**-10),
        ("float8", "mixed_float8", {}, 1.0, 2**-3),
    ):
        run = jax.jit(functools.partial(products, jms.autocast(jnp.matmul, policy, **options)))
        args = size * x, w, size * g
        a, b, c = (v.astype(np.float64) for v in args)
        pairs = zip(run(*args), (a @ b, c @ b.T, a.T @ c), strict=True)
        errors = [np.linalg.norm(np.asarray(p) - q) / np.linalg.norm(q) for p, q in pairs]
        yield f"matmul in {name}", float(np.max(errors)), limit


def convolution_errors():
    """Every sum is 16 * 9 * value**2. Beyond float16's range it is right, or it is not finite."""
    conv = jms.autocast(lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID"), "mixed_float16")
    for name, value in (("in range", 0.5), ("out of range", 64.0)):
        y = np.asarray(jax.jit(conv)(*(jnp.full((16, 16, n, n), value) for n in (8, 3))))
        judged = y if name == "in range" else y[np.isfinite(y)]
        error = np.max(np.abs(judged / (144 * value**2) - 1), initial=0)
        yield f"float16 convolution, {name}", float(error), 2**-10


def guard_errors():
    """A finite step is optax's, and any other changes nothing."""
    params = {"w": jnp.linspace(-1, 1, 4096), "b": jnp.ones(8)}
    grads, sgd = jax.tree.map(jnp.cos, params), optax.sgd(0.1, momentum=0.9)
    plain = optax.chain(optax.clip_by_global_norm(1.0), sgd)
    expected, _ = via_update(plain, grads, plain.init(params), params)
    tx = jms.with_loss_scale(sgd, jms.DynamicLossScale(1024.0), max_norm=1.0)
    scaled = optax.tree.scale(1024.0, grads)
    spoiled = scaled | {"b": scaled["b"].at[3].set(jnp.inf)}
    for name, route in (("apply_gradients", jms.apply_gradients), ("tx.update", via_update)):
        step = jax.jit(functools.partial(route, tx))
        stepped, state = step(scaled, tx.init(params), params)
        yield f"{name}, a finite step", distance(stepped, expected), 1e-6
        yield f"{name}, a skipped step", distance(step(spoiled, state, stepped)[0], stepped), 0.0
    tx = jms.with_loss_scale(sgd, jms.NoOpLossScale(), master_bits=24, moment_bits=8)
    step, half = jax.jit(functools.partial(jms.apply_gradients, tx)), jms.cast_to_half(params)
    start = jms.cast_to_full(half)
    half, state = step(grads, tx.init(half), half)
    half, state = step(grads, state, half)
    moved = optax.tree.sub(start, jms.master_weights(state, half))
    yield "24 and 8 bits, two steps", distance(moved, optax.tree.scale(0.29, grads)), 2**-5


def numerics():
    checks = (*matmul_errors(), *convolution_errors(), *guard_errors())
    rows = [(*check, verdict(*check[1:])) for check in checks]
    show("Numerics (run)", ("", "relative error", "at most", ""), rows)
    yield from (f"{name} is off by {error:.3g}" for name, error, _, said in rows if said != "ok")


def recipe_checks(name, shape):
    """The three products, as they are compiled here, against float64 and the emulation."""
    rng, (m, k, n) = np.random.default_rng(0), shape
    args = x, w, g = [rng.standard_normal(s, np.float32) for s in ((m, k), (k, n), (m, n))]
    run = functools.partial(products, jms.autocast(jnp.matmul, f"mixed_{name}"))
    executable = jax.jit(run).lower(*args).compile()
    found = jax.device_get(executable(*args))
    a, b, c = (v.astype(np.float64) for v in args)
    worst = lambda expected: float(np.max(list(map(distance, found, expected))))
    yield "against float64", worst((a @ b, c @ b.T, a.T @ c)), RECIPE_LIMITS[name]
    if on_accelerator():
        emulated = jax.jit(run)(*jax.device_put(args, jax.devices("cpu")[0]))
        # A few elements may round the other way, as a GPU's division is not exact.
        yield "against a CPU", worst(jax.device_get(emulated)), RECIPE_LIMITS[name] / 10
    spoiled = executable(x, w, np.where(g == g[0, 0], np.inf, g))[1:]
    yield "gradients that hide an infinity", sum(bool(jms.all_finite(v)) for v in spoiled), 0


def recipes(names, shapes, widths, tokens):
    """Checks each 8- and 4-bit recipe, and times those that the device has kernels for."""
    rows = [
        (f"{name}, {'x'.join(map(str, shape))}, {what}", error, limit, verdict(error, limit))
        for name in names
        for shape in shapes
        for what, error, limit in recipe_checks(name, shape)
    ]
    show("Recipes (run)", ("", "error", "at most", ""), rows)
    yield from (f"{name}: {error:.3g}" for name, error, _, said in rows if said != "ok")
    native = [name for name in names if not is_emulated(format_name(name), jax.devices()[0])]
    for width in widths:
        yield from recipe_times(native, width, tokens)


def recipe_times(names, width, tokens):
    rng = np.random.default_rng(0)
    draw = lambda like: jnp.asarray(rng.standard_normal(like.shape, np.float32) / width**0.5)
    args = jax.tree.map(draw, formats.shapes(width, tokens))
    funs = {n: jax.grad(jms.autocast(formats.loss, f"mixed_{n}")) for n in ("bfloat16", *names)}
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        done = pool.map(lambda fun: jax.jit(fun).lower(*args).compile(), funs.values())
        executables = dict(zip(funs, done, strict=True))
    run = lambda executable: jax.block_until_ready(executable(*args))
    times = interleave({n: functools.partial(run, e) for n, e in executables.items()}, ROUNDS)
    rows = [
        (n, 1000 * float(np.median(t)), spread(t / times["bfloat16"])) for n, t in times.items()
    ]
    title = f"Gated MLPs of width {width}"
    show(f"{title}: the gradient (run)", ("", "ms", "over bfloat16 (quartiles)"), rows)
    estimate = lambda name, target: jms.estimate(funs[name], *args, target=target)
    yield from show_estimates(title, estimate, executables, times)
    for name in {"mxfp8", "nvfp4"}.intersection(names) if on_accelerator() else ():
        if "__cudnn$blockScaledDot" not in executables[name].as_text():
            yield f"{name} at width {width} does not call cuDNN's block-scaled matmul"
