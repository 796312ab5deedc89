"""Whole gradients and updates, timed beside their peers."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmp_scale as jms
from benchmarks import models
from benchmarks.accelerator.checks import ERROR_LIMITS, MIB, ROUNDS, distance, verdict
from benchmarks.accelerator.estimates import show_estimates
from benchmarks.compiled import BY_HAND, CONTENDERS, EXPERT, via_update
from benchmarks.harness import Stepper, interleave, show, spread


def scaled_gradient(loss):
    return lambda variables, batch, k: jax.value_and_grad(lambda v: k * loss(v, batch))(variables)


def settled_error(executable, args, expected, scale):
    """The gradient's error at the scale where a dynamic one would settle."""
    while True:
        grads = executable(*args, np.float32(scale))[1]
        if scale <= 1 or jms.all_finite(grads):
            return distance(optax.tree.scale(1 / scale, grads), expected)
        scale /= 2


def workload(model, names, torch_seconds):
    """Times and checks a model's gradient for float32, the hand-cast model and each of `names`."""
    title, args, one = type(model).__name__, models.values_of(model), np.float32(1)
    funs = {n: scaled_gradient(CONTENDERS[n](model)) for n in ("float32", BY_HAND, *names)}

    def compiled(fun, precision=None):
        with jax.default_matmul_precision(precision):
            return jax.jit(fun).lower(*args, one).compile()

    # Compiling takes most of the time, and needs little of the card.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        # A GPU's default float32 matmul is itself reduced, so the reference asks for more.
        exact = pool.submit(compiled, funs["float32"], "highest")
        executables = dict(zip(funs, pool.map(compiled, funs.values()), strict=True))
    expected = exact.result()(*args, one)[1]
    errors = {
        name: settled_error(executable, args, expected, 2.0**16 if name == "float16" else 1.0)
        for name, executable in executables.items()
    }
    run = lambda executable: jax.block_until_ready(executable(*args, one))
    times = interleave({n: functools.partial(run, e) for n, e in executables.items()}, ROUNDS)
    said = {name: verdict(errors[name], ERROR_LIMITS[name] * errors[BY_HAND]) for name in names}
    rows = [
        (
            *(name, 1000 * float(np.median(t)), spread(t / times[BY_HAND])),
            executables[name].memory_analysis().temp_size_in_bytes / MIB,
            *(f"{errors[name]:.3%}", said.get(name)),
        )
        for name, t in times.items()
    ]
    for name, seconds in torch_seconds.items():
        ratio = f"{seconds / np.median(times[BY_HAND]):.2f}"
        rows.append((name, 1000 * seconds, ratio, None, None, None))
    header = ("", "ms", "over by hand (quartiles)", "temporary MiB", "gradient error", "")
    show(f"{title}: the loss and its gradient (run)", header, rows)
    yield from (f"{title} in {n} is off by {errors[n]:.3g}" for n in names if said[n] != "ok")
    estimate = lambda name, target: jms.estimate(funs[name], *args, jnp.float32(1), target=target)
    yield from show_estimates(title, estimate, executables, times)


def guard(width):
    params = {f"w{i}": jnp.ones((width, width)) for i in range(32)}
    adamw = optax.adamw(1e-3)
    guarded = jms.with_loss_scale(adamw, jms.DynamicLossScale(), max_norm=1.0)
    narrow = jms.with_loss_scale(adamw, max_norm=1.0, master_bits=24, moment_bits=8)
    steppers, estimates = {}, {}
    for name, tx, route in (
        ("unguarded optax", optax.chain(optax.clip_by_global_norm(1.0), adamw), via_update),
        ("apply_gradients", guarded, jms.apply_gradients),
        ("tx.update", guarded, via_update),
        ("24 and 8 bits", narrow, jms.apply_gradients),
    ):
        params = optax.tree.cast(params, jnp.bfloat16) if tx is narrow else params
        step = lambda carry, grads, tx=tx, route=route: route(tx, grads, carry[1], carry[0])
        args = (params, tx.init(params)), params
        steppers[name] = Stepper(step, *args)
        types = jax.eval_shape(lambda args=args: args)
        estimates[name] = functools.partial(jms.estimate, step, *types, donate_argnums=0)
    times = interleave(steppers, ROUNDS, calls=5)
    base = times["unguarded optax"]
    rows = [(name, 1000 * float(np.median(t)), spread(t / base)) for name, t in times.items()]
    title = f"guard: clip + AdamW on 32 leaves of {width}x{width} (run)"
    show(title, ("", "ms", "over optax (quartiles)"), rows)
    estimate = lambda name, target: estimates[name](target=target)
    yield from show_estimates(
        "guard", estimate, {n: s.compiled for n, s in steppers.items()}, times
    )


def beside_expert(model, names):
    """Times a model's gradient beside the expert's. Its float32 form may not fit the card."""
    title, args, on_gpu = (
        type(model).__name__,
        models.values_of(model),
        jax.default_backend() == "gpu",
    )
    peer = EXPERT if on_gpu else BY_HAND
    funs = {name: jax.value_and_grad(CONTENDERS[name](model)) for name in (peer, *names)}
    with ThreadPoolExecutor(len(funs)) as pool:
        done = pool.map(lambda fun: jax.jit(fun).lower(*args).compile(), funs.values())
        executables = dict(zip(funs, done, strict=True))

    def run(executable):
        jax.block_until_ready(executable(*args))

    times = interleave({n: functools.partial(run, e) for n, e in executables.items()}, ROUNDS)
    expected, rows = executables[peer](*args)[1], []
    for name, executable in executables.items():
        error = distance(executable(*args)[1], expected)
        said = verdict(error, 0.05 * ERROR_LIMITS.get(name, 1) ** 0.5)
        if said != "ok":
            yield f"{title} in {name} is {error:.3g} from {peer}"
        if on_gpu and "SoftmaxBackward" not in executable.as_text():
            yield f"{title} in {name} does not call cuDNN"
        speed = 1000 * float(np.median(times[name])), spread(times[name] / times[peer])
        held = executable.memory_analysis().temp_size_in_bytes / MIB
        rows.append((name, *speed, held, f"{error:.3%}", said))
    header = ("", "ms", "over the first (quartiles)", "temporary MiB", "gradients differ by", "")
    show(f"{title}: beside {peer} (run)", header, rows)
    estimate = lambda name, target: jms.estimate(funs[name], *args, target=target)
    yield from show_estimates(title, estimate, executables, times)
