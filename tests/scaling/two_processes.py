"""One of two processes. They train a fully sharded model, and then only the second overflows."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from tests.sharding import layouts

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
sharding = NamedSharding(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,)), P("d"))
shard = lambda value: jax.make_array_from_process_local_data(sharding, np.float32([value]))

whole = layouts.weights(), layouts.tokens()
mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
with layouts.as_if_large():
    gradient = jax.grad(jms.autocast(layouts.loss, "mixed_bfloat16"))
    placed = jax.device_put(jax.device_get(whole), layouts.shardings("fully sharded", mesh))
    grads = jax.jit(gradient, out_shardings=NamedSharding(mesh, P()))(*placed)
for ours, alone in zip(
    *map(jax.tree.leaves, (grads, jax.jit(jax.grad(layouts.loss))(*whole))), strict=True
):
    assert np.linalg.norm(np.asarray(ours) - alone) < 0.02 * np.linalg.norm(alone)

tx = jms.with_loss_scale(optax.sgd(1.0), jms.DynamicLossScale(8), max_norm=1.0)
params = shard(0)
state = jax.jit(tx.init)(params)
step = jax.jit(lambda grads, state, params: jms.apply_gradients(tx, grads, state, params))
for grads in ([1, np.inf], [4 * 3, 4 * 4]):
    params, state = step(shard(grads[rank]), state, params)
jms.check(state)
saved = jms.state_dict(state)
own = params.addressable_data(0).item()
print(f"scale {saved['scale']['loss_scale']} skipped {saved['tally']['skipped']} own {own:.3g}")
