"""`estimate` on cuDNN's attention, against JAX's own lowering and FLOPs worked out by hand."""

import functools
import re
import threading

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from jmp_scale._kernels.stand_in import cudnn_attention, standing_in
from jmp_scale._targets import api
from jmp_scale._targets.devices import named
from jmp_scale._targets.summary import summarize
from tests.helpers import needs_compiler

JAXS_OWN = jax.nn.dot_product_attention
CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
B, T, N, H = 4, 256, 8, 64
FORWARD = 4 * B * T * N * H * T
MESH = AbstractMesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)

compiles = needs_compiler("h100")


def shape(*sizes, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(sizes, dtype)


def qkv(length=T, groups=N, width=H, dtype=jnp.bfloat16):
    heads = {"query": N, "key": groups, "value": groups}
    return {name: shape(B, length, n, width, dtype=dtype) for name, n in heads.items()}


def by_hand(arrays, **options):
    return jax.nn.dot_product_attention(**arrays, **options, implementation="cudnn")


def both_passes(fun):
    def loss(arrays):
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(fun(arrays)))

    def step(arrays):
        free = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        return jax.value_and_grad(lambda free: loss(arrays | free))(free)

    return step


def split(arrays, spec):
    return jax.tree.map(lambda x: x.update(sharding=NamedSharding(MESH, spec)), arrays)


@pytest.fixture
def hopper(monkeypatch):
    """Lets JAX trace and lower the real kernel, as it would beside an H100."""
    monkeypatch.setattr(f"{CUDNN}.check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(f"{CUDNN}.check_compute_capability", lambda least: float(least) <= 9)


LENGTHS = shape(B, dtype=jnp.int32)
CASES = {  # The arrays, the options, and the share of the scores that is computed.
    "plain": (qkv(), {}, 1),
    "grouped": (qkv(groups=2), {"is_causal": True}, 1 / 2),
    "window": (qkv(), {"local_window_size": (T // 2 - 1, 0)}, 3 / 8),
    "padded": (qkv() | {"key_value_seq_lengths": LENGTHS}, {"is_causal": True}, 1 / 2),
    "bias": (qkv() | {"bias": shape(1, N, T, T)}, {}, 1),
    "mask": (qkv() | {"mask": shape(B, 1, T, T, dtype=bool)}, {}, 1),
    "residual": (qkv(), {"return_residual": True}, 1),
}
each_case = pytest.mark.parametrize(("arrays", "options", "share"), CASES.values(), ids=CASES)


def lowered_calls(fun, arrays):
    """Each attention call's operands, in any order, its results, and its results' layouts."""
    text = jax.jit(fun).trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
    found = []
    for line in re.findall(r".*custom_call.*\$fmha.*", text):
        taken, given = line.rpartition(" : (")[2].split(") -> ")
        layouts = re.search(r"result_layouts = \[.*xindex>\]", line)[0]
        found.append((sorted(taken.split(", ")), given, layouts))
    return found


@each_case
def test_the_stand_in_is_lowered_as_the_kernel_is(arrays, options, share, hopper):
    if "mask" in arrays and jax.__version_info__ < (0, 12):
        pytest.skip("older releases also compute a gradient for the mask, which nothing reads")
    step = both_passes(lambda arrays: cudnn_attention()(**arrays, **options))
    expected = lowered_calls(step, arrays)
    with standing_in(9):
        assert "__cudnn" not in jax.jit(step).trace(arrays).lower().as_text()
        assert lowered_calls(step, arrays) == expected
    assert len(expected) == 2


def test_the_stand_in_saves_one_float32_array():
    with standing_in(9):
        saved = jax.eval_shape(lambda arrays: jax.vjp(by_hand, arrays)[1], qkv())
    assert [x.shape for x in jax.tree.leaves(saved) if x.dtype == jnp.float32] == [(B, N, T)]


REFUSED = {
    "float32": (qkv(dtype=jnp.float32), {}),
    "wide heads": (qkv(width=264), {}),
    "odd heads": (qkv(width=20), {}),
    "odd length with a bias": (qkv(length=33) | {"bias": shape(1, N, 33, 33)}, {}),
    "a mask of one row": (qkv() | {"mask": shape(B, 1, 1, T, dtype=bool)}, {}),
    "a right window": (qkv(), {"local_window_size": 4}),
    "uneven groups": (qkv(groups=3), {}),
}


@pytest.mark.parametrize(("arrays", "options"), REFUSED.values(), ids=REFUSED)
def test_the_stand_in_refuses_what_jax_does(arrays, options, hopper):
    step = both_passes(functools.partial(by_hand, **options))
    with pytest.raises((NotImplementedError, ValueError)) as expected:
        jax.eval_shape(step, arrays)
    with standing_in(9), pytest.raises(expected.type, match=re.escape(str(expected.value)[:19])):
        jax.eval_shape(step, arrays)


def test_the_limits_are_those_of_the_card():
    attend = jax.jit(by_hand)  # No card may get another's trace from the cache.
    with standing_in(9):
        assert attend.eval_shape(qkv(length=33, width=256)).shape == (B, 33, N, 256)
    with standing_in(8), pytest.raises(NotImplementedError, match="<= 128"):
        attend.eval_shape(qkv(length=33, width=256))
    with standing_in(7.5), pytest.raises(NotImplementedError, match="compute capability 8"):
        attend.eval_shape(qkv())


def test_other_threads_and_later_calls_get_the_real_kernel(hopper):
    texts = []

    def lower():
        lowered = jax.jit(by_hand).trace(qkv()).lower(lowering_platforms=("cuda",))
        texts.append(lowered.as_text())

    with standing_in(9):
        lower()
        thread = threading.Thread(target=lower)
        thread.start()
        thread.join()
    lower()
    assert ["__cudnn$fmha" in text for text in texts] == [False, True, True]
    assert jax.nn.dot_product_attention is JAXS_OWN


@each_case
def test_the_real_kernel_is_priced(arrays, options, share, hopper):
    step = both_passes(functools.partial(by_hand, **options))
    module = jax.jit(step).trace(arrays).lower(lowering_platforms=("cuda",)).compiler_ir("hlo")
    text = module.get_hlo_module().to_string()
    report = summarize(text, named("h100"), devices=1, peak_bytes=0, temporary_bytes=0, analysis={})
    assert [m.flops for m in report.matmuls] == [share * FORWARD, 2.5 * share * FORWARD]


@compiles
@each_case
def test_both_passes_are_priced(arrays, options, share):
    report = jms.estimate(both_passes(functools.partial(by_hand, **options)), arrays, target="h100")
    found = [(m.kind, m.arithmetic, m.flops) for m in report.matmuls]
    assert found == [("attention", "bfloat16", n * share * FORWARD) for n in (1, 2.5)]
    assert "Calls to cuDNN's attention: 2" in str(report)


def mapped(arrays):
    """The queries are mapped along their second axis, and everything else is shared."""
    queries = jnp.stack([arrays["query"], -arrays["query"]], 1)
    return jax.vmap(lambda query: by_hand(arrays | {"query": query}), 1)(queries)


def manual(check_vma):
    spec = P("data", None, "model")
    return jax.shard_map(by_hand, in_specs=(spec,), out_specs=spec, check_vma=check_vma)


SPLIT = split(qkv(groups=2), P("data", None, "model"))
SPLIT_BIAS = SPLIT | split({"bias": shape(1, N, T, T)}, P(None, "model"))
TRANSFORMED = {  # The function, its arrays, one device's share of the work, and the arrays summed.
    "vmap": (mapped, CASES["padded"][0], 2, 0),
    "vmap with a bias": (mapped, CASES["bias"][0], 2, 0),
    "vmap with a mask": (mapped, qkv() | {"mask": shape(T, T, dtype=bool)}, 2, 0),
    "sharded": (by_hand, SPLIT, 1 / 4, 0),
    "sharded with a bias": (by_hand, SPLIT_BIAS, 1 / 4, N // 2 * T * T),
    "shard_map": (manual(False), SPLIT, 1 / 4, 0),
    "checked shard_map": (manual(True), SPLIT, 1 / 4, 0),
}


@compiles
@pytest.mark.parametrize(("fun", "arrays", "share", "sent"), TRANSFORMED.values(), ids=TRANSFORMED)
def test_it_is_mapped_and_partitioned(fun, arrays, share, sent):
    report = jms.estimate(lambda x: both_passes(fun)(x)[1], arrays, target="h100")
    assert [m.flops for m in report.matmuls] == [share * FORWARD, 2.5 * share * FORWARD]
    assert sum(c.bytes for c in report.collectives) == 2 * sent


@compiles
@pytest.mark.parametrize("arrays", [CASES["grouped"][0], CASES["bias"][0], SPLIT])
def test_the_program_around_it_is_that_around_the_real_kernel(arrays, hopper, monkeypatch):
    step = both_passes(by_hand)
    ours = jms.estimate(step, arrays, target="h100")
    # Under another name, JAX's own call compiles with no driver.
    monkeypatch.setattr(f"{CUDNN}.get_custom_call_name", lambda *flags: "renamed")
    monkeypatch.setattr(api, "standing_in", lambda capability: jax.named_scope("real"))
    real = jms.estimate(step, arrays, target="h100")
    assert (ours.uncompiled_attention, real.uncompiled_attention) == (2, 0)
    assert (ours.peak_bytes, ours.bytes_moved) == (real.peak_bytes, real.bytes_moved)


@compiles
def test_a_float32_model_under_autocast_can_call_it():
    step = both_passes(jms.autocast(jax.jit(by_hand), "mixed_float16"))
    report = jms.estimate(step, qkv(dtype=jnp.float32), target="a100")
    assert [(m.kind, m.arithmetic) for m in report.matmuls] == [("attention", "float16")] * 2
    assert jax.nn.dot_product_attention is JAXS_OWN


@compiles
def test_a_reference_that_cannot_be_replaced_is_explained():
    with pytest.raises(ValueError, match="by its full name"):
        jms.estimate(lambda x: JAXS_OWN(**x, implementation="cudnn"), qkv(), target="h100")
