"""Checks that the PyTorch models that are timed beside ours are the same. It needs torch."""

import jax
import numpy as np
import optax
import torch

from benchmarks import models

DECODER = {"layers": 1, "width": 32, "head_width": 16, "vocabulary": 64, "context": 16}
MODELS = (
    models.Unrolled(**DECODER),
    models.Scanned(**DECODER | {"layers": 2}),
    models.ResNet(batch_size=4, size=8, width=8, layers=2, classes=4),
)

if __name__ == "__main__":
    for model in MODELS:
        args = models.values_of(model)
        value, grads = jax.jit(jax.value_and_grad(models.loss_of(model)))(*args)
        loss, weights = models.in_torch(model, *args, "cpu")
        norm = np.linalg.norm([g.norm().item() for g in torch.autograd.grad(loss(), weights)])
        np.testing.assert_allclose(loss().item(), value, rtol=1e-4)
        np.testing.assert_allclose(norm, optax.tree.norm(grads), rtol=1e-3)
        print(type(model).__name__, "has the same loss and gradient norm in both.")
