"""`master_bits` and `moment_bits`."""

import functools
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._scaling.storage import blockwise, moments, rounding, split
from tests.helpers import assert_same_bits, error, normal, via_update

STORED = Path(__file__).with_name("stored")
PARAMS = {"w": normal(64, 64).astype(jnp.bfloat16)}


def wrap(inner, master_bits=24, moment_bits=8):
    bits = {"master_bits": master_bits, "moment_bits": moment_bits}
    return jms.with_loss_scale(inner, jms.NoOpLossScale(), **bits)


def trained(tx, params, grads, route=jms.apply_gradients):
    """Parameters and state after one step for each row of `grads`."""
    step = lambda carry, g: (route(tx, g, carry[1], carry[0]), None)
    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[0])(params, grads)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_a_weight_against_numpy(dtype):
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    x = np.float32(rng.normal(size=4000) * 2.0 ** rng.integers(-28, 13, 4000))
    edges = np.float32([np.inf, -np.inf, np.nan, -0.0, 3.4e38])
    spacing = np.maximum(
        np.ldexp(float(info.eps), np.frexp(x)[1] - 1), float(info.smallest_subnormal)
    )

    @jax.jit
    def forms(x):
        noise = jnp.arange(256, dtype=jnp.uint32)[:, None] << 24
        param, remainder = split.split(x, dtype, rounding.NEAREST)
        return split.round_to(x, dtype, noise), split.join(param, remainder)

    each, joined = (np.asarray(y, np.float64) for y in forms(np.append(x, edges)))
    assert np.all(np.abs(each[:, :-5] - x) < spacing)
    assert np.all(np.abs(each[:, :-5].mean(0) - x) <= spacing / 256)
    # A float16 subnormal is first rounded to 23 bits, which is a 32nd of the remainder's step.
    assert np.all(np.abs(joined[:-5] - x) <= spacing / 256 * (1 / 2 + 1 / 64))
    for y in (*each, joined):
        np.testing.assert_array_equal(y[-5:], [*edges[:4], float(info.max)])


@pytest.mark.parametrize(("bits", "spread"), [(24, 3e-4), (16, 0.02)])
def test_updates_far_below_the_last_bit_add_up(bits, spread):
    tx = wrap(optax.sgd(1e-6), bits, 32)
    params, state = trained(tx, jnp.ones(4096, jnp.bfloat16), jnp.ones((2000, 4096)), via_update)
    moved = 1 - np.asarray(jms.master_weights(state, params))
    assert moved.mean() == pytest.approx(2e-3, rel=0.05)
    assert 0 < moved.std() < spread


def test_a_file_stored_in_format_3_opens():
    tx, _, carry = stored_run(24, 8)
    saved = (STORED / "v3_24_8.msgpack").read_bytes()
    restored = serialization.from_bytes((carry[0] * 0, tx.init(carry[0])), saved)
    assert_same_bits((restored[0], restored[1][3:]), (carry[0], carry[1][3:]))


def test_groups_span_float32s_range_and_keep_what_has_not_changed():
    x = np.asarray(normal(64, 64)) * np.float32(10.0 ** np.linspace(-30, 37, 64))[:, None]
    x[0], x[1, 0], x[2, 0] = 0, 1e-36, np.inf

    @functools.partial(jax.jit, static_argnums=1)
    def round_trip(x, dtype, noise):
        exponents = blockwise.exponents_for(x, (64, 8))
        return blockwise.dequantize(blockwise.quantize(x, dtype, exponents, noise), exponents, 3)

    for values, dtype, floor in (x, jnp.int8, 2**-7), (np.abs(x), jnp.uint8, 2**-11):
        back = np.array(round_trip(values, dtype, rounding.NEAREST))
        peaks = np.abs(values).reshape(64, 8, 8).max(-1).repeat(8, 1)
        assert np.all(np.abs(back[3:] - values[3:]) <= np.abs(values[3:]) / 32 + floor * peaks[3:])
        assert np.all(np.abs(back[3:] - values[3:]) <= np.abs(values[3:]) / 8 + 2**-11 * peaks[3:])
        assert not back[0].any() and back[2, 0] == np.inf
        np.testing.assert_array_equal(round_trip(back, dtype, np.uint32(2**32 - 1)), back)
    assert back[1, 0] > 0


def test_no_group_crosses_a_usual_shard():
    for shape in (4096,), (96, 96), (64, 72), (1000, 1000), (50257, 768), (3, 3, 64, 48):
        block = blockwise.group_shape(shape, shape)
        assert np.prod(block) >= 8
        for length, side in zip(shape, block, strict=True):
            assert all(length // n % side == 0 for n in (2, 3, 4, 6, 8, 24) if length % n == 0)
    assert blockwise.group_shape((4099,), (4099,)) is None
    assert blockwise.group_shape((64, 256), (64, 4)) == (2, 4)


@pytest.mark.parametrize(("bits", "spacing"), [(16, 2**-7), (8, 2**-4)])
def test_a_slow_decay_does_not_stall(bits, spacing):
    first = 1 + np.abs(normal(64, 64))
    grads = np.zeros((1001, 64, 64), np.float32)
    grads[0] = first
    adam = optax.adam(1e-3, b1=0.999)
    params, state = trained(wrap(adam, 32, bits), normal(64, 64), grads)
    moments = jms.wrap_state(wrap(adam, 32, 32), state, params).inner_state[0]
    for moment, start in (moments.mu, first), (moments.nu, first**2):
        ratio = np.asarray(moment) / (0.001 * start * 0.999**1000)
        assert ratio.mean() == pytest.approx(1, abs=spacing)
        assert ratio.std() < 2 * spacing


def test_known_optimizers_follow_float32_at_any_size_and_the_rest_stays_exact():
    adam = optax.adamw(1e-3, eps=1e-20)
    parts = {
        "adam": adam,
        "lion": optax.lion(1e-3),
        "muon": optax.contrib.muon(1e-2),
        "sgd": optax.masked(optax.chain(optax.sgd(1e-3, 0.9), optax.ema(0.5)), lambda _: True),
    }
    labels = {name: name for name in parts} | dict.fromkeys(("tiny", "huge", "bias"), "adam")
    inner = optax.MultiSteps(optax.partition(parts, labels), 2)
    params = dict.fromkeys(labels, PARAMS["w"] / 64) | {"bias": jnp.zeros(8)}
    noisy = normal(60, 64, 64) + normal(64, 64, seed=1)
    grads = dict.fromkeys(labels, noisy)
    grads |= {"tiny": 1e-9 * noisy, "huge": 1e9 * noisy, "bias": normal(60, 8)}
    start = jms.cast_to_full(params)
    expected, plain = trained(inner, start, grads, via_update)
    params, state = trained(wrap(inner), params, grads)
    ours = jms.master_weights(state, params)
    for name in labels:
        limit = {"bias": 1e-5, "lion": 0.06, "muon": 0.1}.get(name, 0.03)
        assert error(ours[name] - start[name], expected[name] - start[name]) < limit, name
    # The others are six accumulated gradients and an average of updates, in float32.
    sizes = jms.stats(state).state_bytes
    assert sizes["moments"] == pytest.approx(9 * 4096 * 1.125, rel=0.01)
    assert sizes["other"] == pytest.approx(7 * 4096 * 4, rel=0.01)
    assert sizes["master"] == 6 * 4096 + 8
    assert sum(sizes.values()) == sum(x.nbytes for x in jax.tree.leaves(state))
    assert_same_bits(state.inner_state.acc_grads, plain.acc_grads)


@pytest.mark.parametrize(("bits", "limit"), [(24, 7.3), (16, 6.3)])
def test_bytes_for_each_parameter(bits, limit):
    shapes = (50257, 768), (768, 3072), (3072,), (1000, 1000)
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    held = params, params, jax.eval_shape(wrap(optax.adamw(1e-3), bits).init, params)
    total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(held))
    assert total / sum(x.size for x in params) <= limit


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_donated_step_gathers_nothing_and_a_skip_keeps_every_bit(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("replica", "d"), axis_types=(kind,) * 2)
    params, grads = normal(64, 72).astype(jnp.bfloat16), normal(64, 72, seed=1)
    options = {"master_bits": 16 if how == "auto" else 24, "moment_bits": 8}
    tx = jms.with_loss_scale(
        optax.sgd(1.0, 0.9),
        jms.NoOpLossScale(),
        axis_name="d" if how == "shard_map" else None,
        **options,
    )
    spec = lambda x: P(None, "d") if x.ndim == 2 else P()
    place = lambda tree: jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, spec(x))), tree
    )
    route = via_update if how == "explicit" else jms.apply_gradients
    step = lambda carry, grads: route(tx, grads, carry[1], carry[0])
    expected, bad = np.float32(params) - grads, place(grads.at[5, 70].set(jnp.nan))
    carry, grads = place(((params, jax.jit(tx.init)(params)), grads))
    if how == "shard_map":
        specs = jax.tree.map(spec, carry)
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs, spec(grads)), out_specs=specs)
    with jax.set_mesh(mesh):
        step = jax.jit(step, donate_argnums=0).lower(carry, grads).compile()
        carry = step(carry, grads)
        kept = lambda carry: jax.tree.map(np.array, (carry[0], carry[1][3:]))
        before = kept(carry)
        carry = step(carry, bad)
    assert not re.search(r" (all-gather|all-to-all|collective-permute)", step.as_text())
    assert_same_bits(kept(carry), before)
    assert error(carry[0], expected) < 2**-7
    assert len({np.asarray(shard.data).tobytes() for shard in carry[0].addressable_shards}) == 2


@functools.cache
def stored_run(master_bits, moment_bits):
    """The run in the stored files. Each product in it is exact, so no compiler can change it."""
    tx = wrap(optax.sgd(2.0**-12, 0.5), master_bits, moment_bits)
    params, grads = jnp.ones(4096, jnp.bfloat16), np.arange(-2048, 2048, dtype=np.float32) / 1024
    step = jax.jit(lambda carry: jms.apply_gradients(tx, grads, carry[1], carry[0]))
    return tx, step, step(step((params, tx.init(params))))


@pytest.mark.parametrize("bits", [(24, 8), (16, 16)], ids=str)
def test_files_stored_in_format_2_open_and_resume(bits, tmp_path):
    tx, step, carry = stored_run(*bits)
    fresh, stem = (carry[0] * 0, tx.init(carry[0])), "v2_{}_{}".format(*bits)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", carry)
        from_orbax = checkpointer.restore(tmp_path / "saved", fresh)
    for restored in (
        pickle.loads((STORED / f"{stem}.pickle").read_bytes()),
        serialization.from_bytes(fresh, (STORED / f"{stem}.msgpack").read_bytes()),
        from_orbax,
    ):
        is_current = bits[1] == 16 or restored is from_orbax
        if is_current:
            assert_same_bits(restored[0], carry[0])
            assert_same_bits(restored[1][3:], carry[1][3:])
            continue
        # The codes of 8-bit moments differ in format 2, and the next step converts them.
        for old, new in ((restored, carry), (step(restored), step(carry))):
            wide = (moments.dequantize(state.inner_state)[0] for _, state in (old, new))
            assert all(error(a, b) < 0.06 for a, b in zip(*wide, strict=True))
            assert error(old[0], new[0]) < 0.01
        assert (restored[1].inner_state[0].trace.version, old[1].inner_state[0].trace.version) == (
            2,
            3,
        )
    assert_same_bits(step(jax.device_get(from_orbax)), step(carry))
    newer = carry[1]._replace(master=carry[1].master._replace(version=jnp.int32(3)))
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        jms.check(newer)


def test_a_running_state_converts_and_syncs():
    tx, step, (params, state) = stored_run(24, 8)
    with_bits = functools.partial(wrap, optax.sgd(1.0, 0.5))
    wide = jms.wrap_state(with_bits(32, 32), state, params)
    grads = np.arange(-2048, 2048) / 1024
    assert error(wide.inner_state[0].trace, 1.5 * grads) < 0.04
    assert error(1 - wide.master, 2.5 * grads / 4096) < 0.04
    np.testing.assert_array_equal(wide.master.astype(jnp.bfloat16), params)
    assert_same_bits(jms.master_weights(state, params), wide.master)
    back = jms.wrap_state(tx, wide, params)
    assert_same_bits(back.master.remainders, state.master.remainders)
    assert_same_bits(jms.wrap_state(with_bits(32, 32), back, params), wide)
    assert_same_bits(step((params, jms.wrap_state(tx, state, params))), step((params, state)))
    middle = jms.wrap_state(with_bits(16, 16), state, params)
    assert_same_bits(
        middle.inner_state[0].trace.values.astype("float32"), wide.inner_state[0].trace
    )
    with pytest.raises(ValueError, match=r"master_bits=16, but.*master_bits=24.*wrap_state"):
        tx.update(params, middle, params)
    with pytest.raises(ValueError, match=r"moment_bits=8, but.*moment_bits=32"):
        with_bits(24, 32).update(params, state, params)
    with pytest.raises(ValueError, match="is float16, but state was made for bfloat16"):
        tx.update(params, state, params.astype(jnp.float16))
    loaded = normal(4096)
    for dtype, limit in (jnp.bfloat16, 2**-16), (jnp.float16, 2**-19):
        synced = jms.sync_master_weights(tx.init(loaded.astype(dtype)), loaded)
        assert error(jms.master_weights(synced, loaded.astype(dtype)), loaded) < limit


def test_impossible_combinations():
    sgd = optax.sgd(1.0)
    for build, message in (
        (lambda: wrap(sgd, 8), r"master_bits must be one of \(32, 24, 16\)"),
        (lambda: wrap(sgd, 24, "8"), "moment_bits must be one of"),
        (lambda: wrap(None, 32, 8), "bare link"),
        (lambda: jms.with_loss_scale(sgd, master_weights=False, master_bits=16), "turns them off"),
        (lambda: wrap(sgd).init(np.ones(2, np.float32)), "but none is"),
        (lambda: wrap(sgd).init({"w": np.ones(2, jnp.float8_e5m2)}), "'w' is float8_e5m2"),
        (lambda: jms.Config(master_bits=24), "param_dtype is float32"),
        (lambda: jms.Config(moment_bits=4), "moment_bits must be one of"),
    ):
        with pytest.raises(ValueError, match=message):
            build()


def test_the_ready_made_step_keeps_a_scanned_stack_in_16_bits():
    @jax.jit
    def loss(params, x):
        layer = lambda x, w: (jnp.tanh(jax.lax.dot(x, w)), None)
        return jnp.mean(jax.lax.scan(layer, x, params["stack"])[0] ** 2)

    config = jms.Config.preset(
        "bfloat16", param_dtype="bf16", master_bits=24, moment_bits=8, max_norm=None
    )
    assert jms.Config.from_json(config.to_json()) == config
    init, step = jms.make_train_step(config, loss, optax.sgd(1.0, 0.9))
    params, x = {"stack": normal(3, 64, 64) / 8}, normal(32, 64)
    state = jax.jit(init)(params)
    assert error(jms.master_weights(state.opt_state, state.params), params) < 2**-16
    traced = jax.jit(step).trace(state, x)
    after, _ = traced.lower().compile()(state, x)
    moved = optax.tree.sub(params, jms.master_weights(after.opt_state, after.params))
    assert error(moved, jax.grad(loss)(params, x)) < 0.03
    scans = [eqn for eqn in traced.jaxpr.eqns if eqn.primitive.name == "scan"]
    stacks = [v.aval for e in scans for v in (*e.invars, *e.outvars) if v.aval.shape == (3, 64, 64)]
    assert {stack.dtype.name for stack in stacks} == {"bfloat16"}


@pytest.mark.parametrize("bits", [24, 16])
def test_a_tree_with_nothing_to_train_takes_a_step(bits):
    tx, params = wrap(optax.adam(0.1), bits, 8), {"ids": jnp.arange(3)}
    new, state = jms.apply_gradients(tx, params, tx.init(params), params)
    assert_same_bits(new, params)
    assert jms.stats(state).applied == 1
