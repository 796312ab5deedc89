"""Trains a mixture of experts on handwritten digits, in float32 and in mixed precision.

Run it with `python -m examples.experts`. It first prints the plan, in which the experts are reduced
and the router is not. Nothing here asks for that: autocast sees that the router's scores decide a
top-k, where rounding two close scores would send a token to another expert.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jmp_scale as jms

EXPERTS, CHOSEN, WIDTH, HIDDEN, BATCH = 8, 2, 64, 128, 128
Params = dict[str, jax.Array]
Data = tuple[jax.Array, jax.Array]  # Images and their labels.


def init() -> Params:
    shapes = {
        "embed": (64, WIDTH),
        "router": (WIDTH, EXPERTS),
        "experts_up": (EXPERTS, WIDTH, HIDDEN),
        "experts_down": (EXPERTS, HIDDEN, WIDTH),
        "head": (WIDTH, 10),
    }
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.normal(0, s[-2] ** -0.5, s)) for name, s in shapes.items()}


def mixture(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sends each token, a row of `x`, to its best experts. Also returns a load-balancing loss."""
    scores = jax.nn.softmax(x @ params["router"])
    gates, choices = jax.lax.top_k(scores, CHOSEN)

    # ragged_dot wants the rows of each expert together, and the size of each group.
    order = jnp.argsort(choices.ravel())
    sizes = jnp.bincount(choices.ravel(), length=EXPERTS)
    tokens = order // CHOSEN
    hidden = jax.nn.gelu(jax.lax.ragged_dot(x[tokens], params["experts_up"], sizes))
    outputs = jax.lax.ragged_dot(hidden, params["experts_down"], sizes)

    combined = jnp.zeros_like(x).at[tokens].add(gates.ravel()[order, None] * outputs)
    imbalance = EXPERTS * jnp.sum(scores.mean(0) * sizes / choices.size)
    return combined, imbalance


def model(params: Params, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A plain float32 classifier that treats each image as one token."""
    x = jax.nn.standardize(images @ params["embed"])
    update, imbalance = mixture(params, x)
    return (x + update) @ params["head"], imbalance


def loss_fn(params: Params, batch: Data) -> jax.Array:
    logits, imbalance = model(params, batch[0])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return loss + 0.01 * imbalance


def digits() -> tuple[Data, Data]:
    """The training and held-out images, each as 64 values from 0 to 1."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = jnp.asarray(images[order] / 16), jnp.asarray(labels[order])
    return (images[256:], labels[256:]), (images[:256], labels[:256])


@dataclasses.dataclass
class Run:
    losses: list[float]
    accuracy: float


def fit(policy: str, steps: int, train: Data, held_out: Data) -> Run:
    tx = jms.with_loss_scale(optax.adamw(optax.cosine_decay_schedule(3e-3, steps)))
    mixed_loss = jms.autocast(loss_fn, policy)

    @jax.jit
    def step(
        params: Params, state: optax.OptState, batch: Data
    ) -> tuple[Params, optax.OptState, jax.Array]:
        loss, grads = jms.value_and_scaled_grad(mixed_loss, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = init()
    state, losses = tx.init(params), []
    for rows in np.random.default_rng(0).integers(len(train[1]), size=(steps, BATCH)):
        params, state, loss = step(params, state, (train[0][rows], train[1][rows]))
        losses.append(float(loss))

    logits, _ = jax.jit(model)(params, held_out[0])
    return Run(losses, float(jnp.mean(logits.argmax(-1) == held_out[1])))


def main(small: bool = False) -> dict[str, Run]:
    train, held_out = digits()
    print(jms.autocast(loss_fn, "mixed").plan(init(), (train[0][:BATCH], train[1][:BATCH])))
    runs = {}
    for policy in ("mixed", "float32"):
        run = runs[policy] = fit(policy, 40 if small else 400, train, held_out)
        print(
            f"{policy:8} loss {run.losses[0]:.3f} -> {run.losses[-1]:.3f}, "
            f"held-out accuracy {run.accuracy:.1%}"
        )
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="take only a few steps")
    main(parser.parse_args().small)
