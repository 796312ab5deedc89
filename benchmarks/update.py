"""The guarded update with clipping, beside its peers."""

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale

import jmp_scale as jms
from benchmarks.harness import Stepper, race

SCALE = 1024.0
ADAMW = optax.adamw(1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
GUARDED = jms.with_loss_scale(ADAMW, jms.DynamicLossScale(SCALE), max_norm=1.0)


def plain(tx, unscale=False):
    def step(carry, grads):
        params, state = carry
        grads = optax.tree.scale(1 / SCALE, grads) if unscale else grads
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def fused(carry, grads):
    return jms.apply_gradients(GUARDED, grads, carry[1], carry[0])


def jmp_recipe(carry, grads):
    old, scale = carry
    grads = scale.unscale(grads)
    finite = jmp.all_finite(grads)
    return jmp.select_tree(finite, plain(CLIPPED)(old, grads), old), scale.adjust(finite)


def flax_recipe(carry, grads):
    # DynamicScale wraps the gradient function, so it gets a loss whose gradient is `grads`.
    old, scale = carry
    scale, finite, _, grads = scale.value_and_grad(optax.tree.vdot)(old[0], grads)
    new = plain(CLIPPED)(old, grads)
    return jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old), scale


def leaves(count, size):
    rng = np.random.default_rng(0)
    return {f"w{i}": jnp.asarray(rng.standard_normal(size, np.float32)) for i in range(count)}


def compare(count, size, rounds):
    params, grads = leaves(count, size), leaves(count, size)
    start = lambda tx: (params, tx.init(params))
    if_finite = optax.apply_if_finite(CLIPPED, 100)
    steps = {
        "AdamW alone": (plain(ADAMW), start(ADAMW)),
        "clip + AdamW, unguarded": (plain(CLIPPED), start(CLIPPED)),
        "jmp_scale apply_gradients": (fused, start(GUARDED)),
        "jmp_scale tx.update": (plain(GUARDED), start(GUARDED)),
        "jmp": (jmp_recipe, (start(CLIPPED), jmp.DynamicLossScale(jnp.float32(SCALE)))),
        "Flax DynamicScale": (flax_recipe, (start(CLIPPED), DynamicScale(scale=SCALE))),
        "optax.apply_if_finite": (plain(if_finite, unscale=True), start(if_finite)),
    }
    if count > 100 and jax.__version_info__ < (0, 12):
        print(f"\njmp and Flax are left out: at {count} leaves, compiling them can exhaust memory.")
        del steps["jmp"], steps["Flax DynamicScale"]
    contenders = {name: Stepper(step, carry, grads) for name, (step, carry) in steps.items()}
    # One call is so short that what ran before it would decide the state of the caches.
    race(f"Update: {count} leaves of {size}", contenders, rounds, calls=5)


def main():
    compare(32, 2**18, rounds=30)
    compare(500, 256, rounds=30)
