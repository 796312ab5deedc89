"""Trains for 12 steps on some devices, resuming from a folder. It can kill itself after step 6."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms


def train(folder, devices, kill=False):
    mesh = jax.make_mesh((devices,), ("d",), (AxisType.Auto,), devices=jax.devices()[:devices])
    config = jms.Config(param_dtype="float16", loss_scale=jms.DynamicLossScale(64, period=4))
    loss = lambda p, x: jnp.mean((jnp.tanh(x @ p["w"]) - x) ** 2)
    init, step = jms.make_train_step(config, loss, optax.adam(optax.linear_schedule(0.1, 0, 20)))
    state = jax.device_put(init({"w": jnp.eye(8)}), NamedSharding(mesh, P()))
    with ocp.StandardCheckpointer() as checkpointer:
        if folder.exists():
            state = checkpointer.restore(folder, state)
        for i in range(int(jms.stats(state).steps), 12):
            x = np.random.default_rng(i).normal(size=(16, 8)) * (np.inf if i in (1, 9) else 1)
            state, _ = jax.jit(step)(state, jax.device_put(x, NamedSharding(mesh, P("d"))))
            if kill and i == 6:
                checkpointer.save(folder, state)
                checkpointer.wait_until_finished()
                os.kill(os.getpid(), signal.SIGKILL)
    return state


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    train(Path(sys.argv[1]), 4, kill=True)
