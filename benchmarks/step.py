"""The whole guarded training step, beside float32 and the peers."""

import importlib.util

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale

import jmp_scale as jms
from benchmarks import workloads
from benchmarks.harness import Stepper, interleave, race, show, spread
from benchmarks.update import plain

# A small rate keeps every contender's steps finite, so that none is timed while skipping.
ADAMW = optax.adamw(1e-5)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
SCALE = 1024.0


def float32(work):
    def step(carry, batch):
        return plain(CLIPPED)(carry, jax.grad(work.loss)(carry[0], batch))

    return Stepper(step, (work.params, CLIPPED.init(work.params)), work.batch)


def ours(work, dtype, **options):
    needs_scale = dtype == "float16" and not options.get("per_matmul_scale")
    scale = jms.DynamicLossScale(SCALE) if needs_scale else jms.NoOpLossScale()
    tx = jms.with_loss_scale(ADAMW, scale, max_norm=1.0)
    loss = jms.autocast(work.loss, f"mixed_{dtype}", **options)

    def step(carry, batch):
        params, state = carry
        _, grads = jms.value_and_scaled_grad(loss, state)(params, batch)
        return jms.apply_gradients(tx, grads, state, params)

    return Stepper(step, (work.params, tx.init(work.params)), work.batch)


def jmp_cast(work, dtype):
    policy = jmp.get_policy(f"p=f32,c={dtype},o=f32")

    def step(carry, batch):
        old, scale = carry
        loss = lambda params: scale.scale(work.loss(*policy.cast_to_compute((params, batch))))
        grads = scale.unscale(jax.grad(loss)(old[0]))
        finite = jmp.all_finite(grads)
        return jmp.select_tree(finite, plain(CLIPPED)(old, grads), old), scale.adjust(finite)

    scale = jmp.DynamicLossScale(jnp.float32(SCALE)) if dtype == "float16" else jmp.NoOpLossScale()
    return Stepper(step, ((work.params, CLIPPED.init(work.params)), scale), work.batch)


def flax_dtype(work, dtype):
    loss = workloads.with_flax_dtype(work.loss, jnp.dtype(dtype))

    def step(carry, batch):
        old, scale = carry
        scale, finite, _, grads = scale.value_and_grad(loss)(old[0], batch)
        new = plain(CLIPPED)(old, grads)
        return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old), scale

    carry = (work.params, CLIPPED.init(work.params)), DynamicScale(scale=SCALE)
    return Stepper(step, carry, work.batch)


def compare(work, time_slow_torch, rounds=15):
    contenders = {"float32": float32(work)}
    for dtype in ("bfloat16", "float16"):
        contenders[f"{dtype} jmp_scale"] = ours(work, dtype)
        contenders[f"{dtype} jmp"] = jmp_cast(work, dtype)
        contenders[f"{dtype} Flax"] = flax_dtype(work, dtype)
    contenders["float16 jmp_scale, per-matmul"] = ours(work, "float16", per_matmul_scale=True)
    contenders["float8 jmp_scale"] = ours(work, "float8")
    slow = {}
    if importlib.util.find_spec("torch"):
        from benchmarks import torch_peer

        for dtype in ("float32", "bfloat16", "float16"):
            if torch_peer.has_fast_kernels(dtype):
                contenders[f"{dtype} torch"] = torch_peer.stepper(work, dtype)
            elif time_slow_torch:
                slow[f"{dtype} torch"] = torch_peer.stepper(work, dtype)
    times = race(f"Step: {work.title}", contenders, rounds)
    rows = []
    for dtype in ("bfloat16", "float16"):
        peer = min((f"{dtype} jmp", f"{dtype} Flax"), key=lambda name: np.median(times[name]))
        rows.append((f"{dtype} jmp_scale over {peer}", times[f"{dtype} jmp_scale"] / times[peer]))
    scaled = times["float16 jmp_scale, per-matmul"] / times["float16 jmp_scale"]
    rows.append(("per-matmul over plain float16", scaled))
    for name, once in interleave(slow, rounds=1, warm_up=0).items():
        rows.append((f"{name} over float32, one step", once / np.median(times["float32"])))
    show("Head to head", ("", "time ratio"), [(name, spread(ratios)) for name, ratios in rows])


def main():
    for make in (workloads.transformer, workloads.mlp, workloads.resnet):
        # Where torch emulates a format, one step of the other two workloads takes minutes.
        compare(make(), time_slow_torch=make is workloads.mlp)
