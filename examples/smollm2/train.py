"""The loss, the optimizer and the mixed-precision training step."""

from collections.abc import Callable

import jax
import optax
from flax import nnx

import jmp_scale as jms

from .data import Examples
from .model import Size, SmolLM2, load

Overrides = dict[str, str | dict[str, str]]
Step = Callable[[SmolLM2, jms.flax.Optimizer, Examples], jax.Array]


def loss_fn(model: SmolLM2, batch: Examples) -> jax.Array:
    """The mean cross-entropy of the scored tokens, each predicted from those before it."""
    logits, _ = model(batch.tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tokens[:, 1:])
    return losses.mean(where=batch.scored[:, 1:])


def quantized(size: Size, format: str) -> SmolLM2:
    """The model with frozen layers. Its embedding is also its head, which needs more bits."""
    return load(size, lambda model: jms.quantize(model, format, exempt="embed_tokens"))


def full_optimizer(model: SmolLM2, learning_rate: float) -> jms.flax.Optimizer:
    """Trains every weight, with 3.25 bytes of state for each where the default takes 12."""
    tx = jms.with_loss_scale(
        optax.adamw(learning_rate), max_norm=1.0, master_bits=24, moment_bits=8
    )
    # Outside jit, the moments would first be made in float32.
    return nnx.jit(lambda model: jms.flax.Optimizer(model, tx, wrt=nnx.Param))(model)


def lora_optimizer(model: SmolLM2, learning_rate: float) -> jms.flax.Optimizer:
    """Trains only the adapters. They are small, so their state stays in float32."""
    tx = jms.with_loss_scale(optax.adamw(learning_rate), max_norm=1.0)
    return jms.flax.Optimizer(model, tx, wrt=nnx.LoRAParam)


def make_step(policy: str = "mixed", overrides: Overrides | None = None) -> Step:
    """Returns a step that updates the model and the optimizer in place, and returns the loss."""
    mixed_loss = jms.autocast(loss_fn, policy, overrides=overrides)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: SmolLM2, optimizer: jms.flax.Optimizer, batch: Examples) -> jax.Array:
        loss, grads = optimizer.value_and_scaled_grad(mixed_loss)(model, batch)
        optimizer.update(model, grads)
        return loss

    return step


def calibrate(
    model: SmolLM2, optimizer: jms.flax.Optimizer, batch: Examples, policy: str, tolerance: float
) -> Overrides:
    """Finds the matmuls that need a wider format than an 8-bit `policy` gives them."""
    trained = nnx.DiffState(0, optimizer.wrt)
    report = jms.calibrate(
        loss_fn, model, batch, policy=policy, tolerance=tolerance, argnums=trained
    )
    print(report, end="\n\n")
    return report.overrides
