"""Fine-tunes a pretrained ResNet-18 on handwritten digits, in float32 and in mixed precision.

Run it with `python -m examples.vision`. It downloads timm/resnet18.a1_in1k (47 MB) from the
Hugging Face hub. The images come with scikit-learn.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import jmp_scale as jms

BATCH = 32
Data = tuple[jax.Array, jax.Array]  # Images and their labels.


def conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # PyTorch pads both sides alike, which "SAME" does not do at a stride of 2.
    padding = size // 2
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs
    )


def norm(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), norm(outputs, rngs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), norm(outputs, rngs)
        shortcut = [conv(inputs, outputs, 1, 2, rngs), norm(outputs, rngs)] if stride == 2 else []
        self.downsample = nnx.Sequential(*shortcut)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.bn1(self.conv1(x)))
        return nnx.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nnx.Module):
    """A plain float32 model, whose layers have timm's names. It takes RGB values from 0 to 1."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), norm(64, rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.Sequential(Block(inputs, outputs, rngs), Block(outputs, outputs, rngs))
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = (images - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((1, 2)))


def pretrained() -> ResNet18:
    """The model with its ImageNet weights and batch statistics."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for (*module, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        prefix = ".".join(str(part) for part in module if part != "layers")
        value = weights[f"{prefix}.{names.get(leaf, leaf)}"]
        # PyTorch puts a kernel's output and input axes first, and Flax puts them last.
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        variable.set_value(jnp.asarray(value))
    return model


def digits() -> tuple[Data, Data]:
    """The training and held-out images, enlarged from 8×8 grey to 32×32 RGB."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images = jax.image.resize(data.images[order, ..., None] / 16, (len(order), 32, 32, 3), "linear")
    labels = jnp.asarray(data.target[order])
    return (images[256:], labels[256:]), (images[:256], labels[:256])


def loss_fn(model: ResNet18, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit(static_argnames="policy")
def step(model: ResNet18, optimizer: jms.flax.Optimizer, batch: Data, policy: str) -> jax.Array:
    loss, grads = optimizer.value_and_scaled_grad(jms.autocast(loss_fn, policy))(model, *batch)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def accuracy(model: ResNet18, images: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(model(images).argmax(-1) == labels)


@dataclasses.dataclass
class Run:
    model: ResNet18
    optimizer: jms.flax.Optimizer
    losses: list[float]
    accuracy: float


def fine_tune(policy: str, steps: int, train: Data, held_out: Data) -> Run:
    model = pretrained()
    # The last stage would shrink these small images to one pixel. Keep it for larger ones.
    model.layer4 = nnx.Sequential()
    model.fc = nnx.Linear(256, 10, rngs=nnx.Rngs(0))
    tx = jms.with_loss_scale(optax.adamw(optax.cosine_decay_schedule(2e-3, steps)))
    # When it skips a step, this optimizer also restores the batch statistics, which the forward
    # pass has already changed. With nnx.Optimizer, one bad batch would leave them NaN for good.
    optimizer = jms.flax.Optimizer(model, tx, wrt=nnx.Param)

    losses = []
    for rows in np.random.default_rng(0).integers(len(train[1]), size=(steps, BATCH)):
        losses.append(float(step(model, optimizer, (train[0][rows], train[1][rows]), policy)))

    for_evaluation = nnx.clone(model)
    for_evaluation.eval()
    return Run(model, optimizer, losses, float(accuracy(for_evaluation, *held_out)))


def main(small: bool = False) -> dict[str, Run]:
    train, held_out = digits()
    runs = {}
    for policy in ("mixed", "float32"):
        run = runs[policy] = fine_tune(policy, 6 if small else 30, train, held_out)
        print(
            f"{policy:8} loss {run.losses[0]:.3f} -> {run.losses[-1]:.3f}, "
            f"held-out accuracy {run.accuracy:.1%}"
        )

    run = runs["mixed"]
    bad_batch = train[0][:BATCH].at[0, 0, 0, 0].set(jnp.nan), train[1][:BATCH]
    step(run.model, run.optimizer, bad_batch, "mixed")
    print(
        f"After a batch with a NaN pixel: {jms.stats(run.optimizer).skipped} step skipped; "
        f"weights and batch statistics finite: {jms.all_finite(nnx.state(run.model))}"
    )
    return runs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="take only a few steps")
    main(parser.parse_args().small)
