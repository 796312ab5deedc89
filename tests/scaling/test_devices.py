import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from tests.helpers import both_paths, error, normal, via_update

SCALE, SGD = jms.DynamicLossScale(8), optax.sgd(1.0, 0.9)
PARAMS = {"rows": normal(64, 8), "columns": normal(8, 64), "whole": normal(3)}
GRADS = jax.tree.map(lambda x: 8 * jnp.cos(x), PARAMS)
BAD = {**GRADS, "rows": GRADS["rows"].at[20, 0].set(jnp.inf)}
SPECS = {"rows": P("d"), "columns": P(None, "d"), "whole": P()}
NORM = np.sqrt(sum(np.sum(np.square(g / 8)) for g in GRADS.values()))
EXPECTED = jax.tree.map(lambda p, g: p - g / 8 / NORM, PARAMS, GRADS)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def specs_of(tree, specs=SPECS):
    return jax.tree.map_with_path(lambda path, _: specs.get(getattr(path[-1], "key", 0), P()), tree)


def placed(tree, mesh, specs):
    put = lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec))
    return jax.tree.map(put, tree, specs_of(tree, specs))


def collectives(compiled):
    """The result type of each collective that an applied step runs."""
    entry = compiled.as_text()
    assert not re.search(r" (all-gather|all-to-all|collective-permute)", entry)
    found = [line for line in entry.splitlines() if re.search(r" all-reduce(-start)?\(", line)]
    return [line.split(" all-reduce")[0] for line in found if "branch_0" not in line]


def assert_right(step, *args):
    params, state = step(GRADS, *args)
    assert error(params, EXPECTED) < 1e-6
    assert float(jms.stats(state).grad_norm) == pytest.approx(NORM, rel=1e-5)
    params, state = step(BAD, *args)
    assert error(params, PARAMS) == 0
    assert [s.data.item() for s in state.scale.loss_scale.addressable_shards] == [4] * 4
    assert (jms.stats(state).first_bad_path, jms.stats(state).inf_leaves) == ("rows", 1)


@both_paths
@pytest.mark.parametrize("specs", [SPECS, {}], ids=["sharded", "replicated"])
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_every_shard_agrees(how, specs, apply):
    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    axis = "d" if how == "shard_map" and specs else None
    tx = jms.with_loss_scale(SGD, SCALE, max_norm=1.0, axis_name=axis)
    args = placed((GRADS, tx.init(PARAMS), PARAMS), mesh, specs)
    step = functools.partial(apply, tx)
    if how == "shard_map":
        each = specs_of(args, specs)
        step = jax.shard_map(step, mesh=mesh, in_specs=each, out_specs=(each[2], each[1]))
    with jax.set_mesh(mesh):
        step = jax.jit(step)
        assert_right(lambda grads, *rest: step(placed(grads, mesh, specs), *rest), *args[1:])
        found = collectives(step.lower(*args).compile())
    assert len(found) == bool(specs)
    assert all(re.findall(r"\[(.*?)\]", types) in ([""], ["", ""]) for types in found)


def test_an_axis_that_was_not_named_is_refused():
    tx = jms.with_loss_scale(None, SCALE)
    update = lambda g: tx.update({"w": g}, tx.init({"w": g}))[0]
    with pytest.raises(ValueError, match=r"'w' differs.*axis_name='d'.*pmean"):
        jax.shard_map(update, mesh=mesh_of(), in_specs=P("d"), out_specs=P("d"))(jnp.ones(4))
    update = lambda value: tx.update(1.0, tx.init(1.0), value=value[0])[0]
    with pytest.raises(ValueError, match="'value' differs"):
        jax.shard_map(update, mesh=mesh_of(), in_specs=P("d"), out_specs=P())(jnp.ones(4))
    with pytest.raises(ValueError, match="omit axis_name"):
        jms.with_loss_scale(axis_name="d").update(1.0, tx.init(1.0))


@pytest.mark.parametrize("axis", [None, "d"])
@pytest.mark.parametrize("how", ["pmap", "unchecked"])
def test_shards_agree_where_types_do_not_show_what_varies(how, axis):
    tx = jms.with_loss_scale(SGD, SCALE, max_norm=1.0, axis_name=axis)

    def local(grads):
        params, state = via_update(tx, grads, tx.init(jnp.zeros(1)), jnp.zeros(1))
        return params, state.scale.loss_scale[None]

    if how == "pmap":
        step = lambda g: jax.pmap(local, axis_name="d")(g[:, None])
    else:
        step = jax.shard_map(
            local, mesh=mesh_of(), in_specs=P("d"), out_specs=P("d"), check_vma=False
        )
    params, scales = jax.jit(step)(jnp.array([1, jnp.inf, 1, 1]))
    assert (params.ravel().tolist(), scales.ravel().tolist()) == ([0] * 4, [4] * 4)
    params, _ = jax.jit(step)(jnp.full(4, 80.0))
    assert params.ravel().tolist() == pytest.approx([-0.5 if axis else -1] * 4)


def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.scaling.two_processes", address]
    workers = [
        subprocess.Popen(
            [*command, str(i)], stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]
        )
        for i in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert outputs == ["scale 4.0 skipped 1 own -0.6", "scale 4.0 skipped 1 own -0.8"]
