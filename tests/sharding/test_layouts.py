import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jmp_scale as jms
from tests.fusion.emulated_gpu import emulated_gpu
from tests.helpers import error, normal
from tests.sharding import layouts
from tests.sharding.layouts import LAYOUTS, P, as_if_large, loss, mesh_of, shardings

ARGS = layouts.weights(), layouts.tokens()


@functools.cache
def expected():
    return jax.jit(jax.grad(loss))(*ARGS)


def worst(actual, wanted):
    return max(jax.tree.leaves(jax.tree.map(error, actual, wanted)))


def mixed(fun, **options):
    return jms.autocast(fun, "mixed_bfloat16", **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("layout", "on_gpu"), [*((name, True) for name in LAYOUTS), ("sequence", False)]
)
def test_the_gradient_is_one_devices(layout, on_gpu, kind):
    mesh, wanted = mesh_of(kind), expected()
    stream = LAYOUTS[layout][0] if kind is AxisType.Explicit else None
    fun = mixed(functools.partial(loss, stream=stream))
    device = emulated_gpu() if on_gpu else contextlib.nullcontext([True])
    with jax.set_mesh(mesh), as_if_large(), device as calls:
        args = jax.device_put(ARGS, shardings(layout, mesh))
        notes = {row.fusion.partition(" in ")[0] for row in fun.plan(*args).matmuls}
        grads = jax.jit(jax.grad(fun))(*args)
    assert notes == {"", "attention", "loss"} and calls
    assert worst(grads, wanted) < 0.02


@pytest.mark.parametrize("check_vma", [True, False])
def test_data_parallel_in_shard_map_keeps_the_kernel(check_vma):
    def local(params, batch):
        grads = jax.grad(lambda x: jax.lax.pmean(mixed(loss)(x, batch), "x"))(params)
        return grads if check_vma else jax.lax.pmean(grads, "x")

    specs, wanted = {"in_specs": (P(), P("x")), "out_specs": P()}, expected()
    with emulated_gpu() as calls:
        grads = jax.jit(jax.shard_map(local, mesh=mesh_of(), check_vma=check_vma, **specs))(*ARGS)
    assert len(calls) >= 2 and worst(grads, wanted) < 0.02


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("spec", [P(None, None, "x"), P(None, "x")])
def test_each_device_attends_with_its_own_heads(key_heads, spec):
    q, k, v = (normal(1, 128, n, 16, seed=i) for i, n in enumerate((8, key_heads, key_heads)))
    fun = lambda *args: jnp.sum(jax.nn.dot_product_attention(*args, is_causal=True) ** 2)
    wanted = jax.grad(fun, (0, 1, 2))(q, k, v)
    q = jax.device_put(q, NamedSharding(mesh_of(), spec))
    with emulated_gpu():
        program = jax.jit(jax.grad(mixed(fun), (0, 1, 2))).lower(q, k, v).compile()
    assert worst(program(q, k, v), wanted) < 0.01
    assert set(re.findall(r"f32\[(?:1,)?(\d),128,128\]", program.as_text())) <= {"1", "2"}


@pytest.mark.parametrize("layout", ["fully sharded", "tensor"])
def test_frozen_weights_under_a_budget(layout):
    frozen, mesh = jms.quantize(ARGS[0], "int8", exempt="embedding"), mesh_of()
    tuned = lambda embedding, rest, batch: loss({**rest, "embedding": embedding}, batch)
    wanted = jax.jit(jax.grad(tuned))(frozen["embedding"], jms.dequantize(frozen), ARGS[1])
    weights, batch = jax.device_put(ARGS, shardings(layout, mesh))
    frozen = jms.quantize(weights, "int8", exempt="embedding")
    args = frozen["embedding"], frozen, batch
    roomy = mixed(tuned, memory="1 GiB").plan(*args).memory.expected_bytes
    tight = mixed(tuned, memory=int(0.9 * roomy))
    assert tight.plan(*args).memory.changes
    assert error(jax.jit(jax.grad(tight))(*args), wanted) < 0.02


def test_experts_on_their_own_devices():
    def experts(w, x):
        gates = jax.nn.softmax(x @ w["router"])
        hidden = jax.nn.gelu(jnp.einsum("td,edh->eth", x, w["up"]))
        return jnp.mean(jnp.einsum("te,etd->td", gates, hidden @ w["down"]) ** 2)

    w = {"router": normal(32, 4) / 6, "up": normal(4, 32, 64) / 6, "down": normal(4, 64, 32) / 8}
    x, on = normal(64, 32), lambda *spec: NamedSharding(mesh_of(), P(*spec))
    placed = jax.device_put((w, x), ({"router": on(), "up": on("x"), "down": on("x")}, on("x")))
    assert worst(jax.jit(jax.grad(mixed(experts)))(*placed), jax.grad(experts)(w, x)) < 0.02


@pytest.mark.parametrize("words", [16, 4096])
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")])
def test_an_embeddings_gradient_is_summed_in_float32(words, spec):
    """One word comes 2,000 times, and some are out of range."""
    ids = jnp.zeros((4, 512), jnp.int32).at[:, :12].set(jnp.arange(-3, 9) * 3)
    fun = lambda table, ids: jnp.nansum(jnp.take(table["embedding"], ids, 0))
    table, on = {"embedding": normal(words, 32)}, functools.partial(NamedSharding, mesh_of())
    with as_if_large():
        placed = jax.device_put((table, ids), (on(spec), on(P("x"))))
        grads = jax.jit(jax.grad(mixed(fun)), out_shardings=on(spec))(*placed)
        mapped = jax.jit(jax.vmap(jax.grad(mixed(fun)), (None, 0)))(*placed)
    wanted = jax.grad(fun)(table, ids)["embedding"]
    np.testing.assert_allclose(grads["embedding"], wanted, rtol=0.004)
    np.testing.assert_allclose(mapped["embedding"].sum(0), wanted, rtol=0.004)


def test_a_table_that_is_not_trained_or_is_exempt_stays_exact():
    on = NamedSharding(mesh_of(), P("x"))
    table, ids = jax.device_put(({"angles": normal(64, 32)}, jnp.arange(64)), on)
    fun = lambda scale, table: jnp.sum(scale * table["angles"][ids] ** 2)
    exempt = jms.get_policy("mixed_bfloat16", exempt="angles")
    with as_if_large():
        assert error(jax.grad(mixed(fun))(1.0, table), fun(1.0, table)) < 1e-6
        grads = jax.grad(jms.autocast(fun, exempt), 1)(1.0, table)
    assert error(grads, 2 * table["angles"]) < 1e-6


@pytest.mark.parametrize(("centres", "dtype"), [(False, "bfloat16"), (True, "float32")])
def test_the_stream_is_saved_narrow_only_if_nothing_cancels_it(centres, dtype):
    def fun(ws, x):
        centred = lambda x: x - x.mean(-1, keepdims=True) if centres else x
        layer = lambda x, w: (x + layouts.norm(centred(x)) @ w["kernel"], None)
        return jnp.mean(jnp.sin(jax.lax.scan(layer, x, ws)[0]))

    ws, x = {"kernel": normal(3, 32, 32) / 6}, 1000 + normal(256, 32)
    placed = jax.device_put(x, NamedSharding(mesh_of(), P("x")))
    with as_if_large():
        _, pull_back = jax.vjp(lambda ws: mixed(fun)(ws, placed), ws)
    saved = {y.dtype.name for y in jax.tree.leaves(pull_back) if y.shape == (3, 256, 32)}
    assert max(saved, key=lambda name: jnp.dtype(name).itemsize) == dtype
    assert error(pull_back(1.0)[0], jax.grad(fun)(ws, x)) < 0.03


@pytest.mark.parametrize("sizes", [(4, 1), (2, 2)])
def test_a_vocabulary_on_an_explicit_axis_is_chunked(sizes):
    mesh = jax.make_mesh(sizes, ("data", "words"), (AxisType.Explicit,) * 2)
    fun = lambda w, x, y: optax.softmax_cross_entropy(x @ w, jax.nn.one_hot(y, 2048)).mean()
    args = normal(32, 2048), normal(4, 128, 32) / 6, layouts.tokens()[0]
    wanted = jax.grad(fun)(*args)
    with jax.set_mesh(mesh):
        args = jax.device_put(args, (P(None, "words"), P("data"), P("data")))
        assert mixed(fun).plan(*args).matmuls[0].fusion.startswith("loss in")
        grads = jax.jit(jax.grad(mixed(fun)))(*args)
    assert error(grads, wanted) < 0.01 and grads.sharding.is_equivalent_to(args[0].sharding, 2)


@pytest.mark.parametrize("averages_loss", [False, True])
def test_replicas_do_not_train_alone_in_silence(averages_loss):
    plain = lambda w, x: jnp.mean((x @ w - 1) ** 2)
    w, x = jnp.zeros((4, 16, 4)), normal(4, 32, 16)

    def trained(fun, **settings):
        config = jms.Config.preset("float32", max_norm=None, **settings)
        init, step = jms.make_train_step(config, fun, optax.sgd(1.0))
        return jax.pmap(lambda w, x: step(init(w), x)[0].params, "b")(w, x)

    alone = lambda *args: jax.lax.pmean(plain(*args), "b") if averages_loss else plain(*args)
    with pytest.raises(ValueError, match=r"its own model.*jax\.lax\.pmean\(params, 'b'\)"):
        trained(alone, axis_name="b")
    for replica in np.asarray(trained(lambda w, x: plain(jax.lax.pmean(w, "b"), x))):
        assert error(replica, -jax.grad(plain)(w[0], x)) < 1e-6


def test_a_second_derivative_outside_jit():
    attend = lambda q, k, v: jnp.sum(jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2)
    twice = lambda fun: jax.grad(lambda *args: jnp.sum(jax.grad(fun)(*args) ** 2))
    args = [normal(4, 128, 1, 16, seed=i) for i in range(3)]
    placed = jax.device_put(args, NamedSharding(mesh_of(), P("x")))
    assert error(twice(mixed(attend))(*placed), jax.jit(twice(attend))(*args)) < 0.03
