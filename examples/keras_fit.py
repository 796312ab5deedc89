"""Trains a Keras 3 model with `fit` on the JAX backend, in float32 and in mixed precision.

Run it with `python -m examples.keras_fit`. docs/examples.md gives the limits of this approach.
"""

import argparse
import dataclasses
import os
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads this when it is imported.

import jax
import keras
import numpy as np
from sklearn.datasets import load_digits

import jmp_scale as jms

BATCH = 64
Data = tuple[np.ndarray, np.ndarray]  # Images and their labels.
# The values of the model's, optimizer's and metrics' variables.
State = tuple[list[jax.Array], ...]


class MixedModel(keras.Model):
    """Runs `fit` and `evaluate` in mixed precision. `predict` stays in float32."""

    def compute_loss_and_updates(self, *args: Any, **kwargs: Any) -> Any:
        return jms.autocast(super().compute_loss_and_updates, "mixed")(*args, **kwargs)

    def train_step(self, state: State, data: Data) -> tuple[dict[str, jax.Array], State]:
        logs, new_state = super().train_step(state, data)
        return logs, jms.select_tree(jms.all_finite(new_state), new_state, state)


def build() -> keras.Model:
    """A plain float32 model. Keras's own dtype policy is left as it is."""
    keras.utils.set_random_seed(0)
    images = keras.Input((8, 8, 1))
    x = keras.layers.Conv2D(32, 3, activation="relu")(images)
    x = keras.layers.BatchNormalization(momentum=0.9)(x)
    x = keras.layers.Dense(64, activation="relu")(keras.layers.Flatten()(x))
    return keras.Model(images, keras.layers.Dense(10)(keras.layers.Dropout(0.1)(x)))


def digits() -> tuple[Data, Data]:
    """The training images, in whole batches, and the held-out ones."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(28 * BATCH)
    images = data.images[order, ..., None].astype(np.float32) / 16
    labels = data.target[order].astype(np.int32)
    return (images[256:], labels[256:]), (images[:256], labels[:256])


@dataclasses.dataclass
class Run:
    model: keras.Model
    losses: list[float]
    accuracy: float


def fit(model: keras.Model, epochs: int, train: Data, held_out: Data) -> Run:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-3), loss, metrics=["accuracy"])
    history = model.fit(*train, batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0)
    _, accuracy = model.evaluate(*held_out, batch_size=BATCH, verbose=0)
    return Run(model, history.history["loss"], accuracy)


def main(small: bool = False) -> dict[str, Run]:
    train, held_out = digits()
    plain = build()
    # The two share their layers, so `plain` is trained too, and can be saved with no custom class.
    mixed = MixedModel(plain.input, plain.output)

    runs = {}
    for name, model in (("mixed", mixed), ("float32", build())):
        run = runs[name] = fit(model, 2 if small else 10, train, held_out)
        print(
            f"{name:8} loss {run.losses[0]:.3f} -> {run.losses[-1]:.3f}, "
            f"held-out accuracy {run.accuracy:.1%}"
        )

    before = int(mixed.optimizer.iterations.numpy())
    images = train[0][:BATCH].copy()
    images[0, 0, 0] = np.nan
    mixed.fit(images, train[1][:BATCH], batch_size=BATCH, verbose=0)
    print(
        f"After a batch with a NaN pixel: {mixed.optimizer.iterations.numpy() - before} steps "
        f"applied; weights and batch statistics finite: {jms.all_finite(mixed.get_weights())}"
    )
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="train for only two epochs")
    main(parser.parse_args().small)
