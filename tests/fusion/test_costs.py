"""What fusing holds, repeats and exchanges."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

import jmp_scale as jms
from tests.fusion import variants
from tests.fusion.fused import notes
from tests.helpers import lowered_matmuls, needs_compiler

T = 8192


def shaped(*shape, dtype=jnp.float32, spec=None):
    mesh = AbstractMesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)
    sharding = None if spec is None else NamedSharding(mesh, spec)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def attention(step=None, softmax="plain 0", ending="plain 0"):
    def fun(w, lengths):
        data, scores = {"lengths": lengths}, jnp.einsum("bqhd,bkhd->bhqk", w["q"], w["k"]) / 8
        scores = variants.STEPS[step](scores, w, data) if step else scores
        results = variants.ENDINGS[ending](variants.SOFTMAXES[softmax](scores, w, data), scores, w)
        return sum(jnp.square(x).sum() for x in jax.tree.leaves(results))

    return fun


@functools.cache
def peak(fuse="auto", **variant):
    weights = dict.fromkeys("qkv", shaped(1, T, 2, 64)) | {"table": shaped(2, 8)}
    step = jax.value_and_grad(jms.autocast(attention(**variant), "mixed_bfloat16", fuse=fuse))
    return jms.estimate(step, weights, shaped(1, dtype=jnp.int32), target="h100").peak_bytes


@needs_compiler("h100")
@pytest.mark.parametrize(
    "variant",
    [{"step": "table"}, {"softmax": "sink"}, {"softmax": "where"}, {"ending": "largest"}],
    ids=str,
)
def test_a_variant_holds_no_whole_matrix(variant):
    assert peak(**variant) < 3 * peak("portable")


def cross_entropy(head, x, labels):
    each = optax.softmax_cross_entropy_with_integer_labels(x @ head, labels)
    return each.mean(where=labels > 0)


def distillation(head, x, labels):
    teacher = jax.nn.softmax(jax.lax.stop_gradient(jnp.sin(x) @ jnp.cos(head)))
    return optax.kl_divergence(jax.nn.log_softmax(x @ head), teacher).mean()


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("loss", [cross_entropy, distillation])
@pytest.mark.parametrize("trained", [(0, 1), 1], ids=["trained head", "frozen head"])
def test_a_chunked_loss_repeats_no_matmul(loss, policy, trained):
    args = shaped(64, 4096), shaped(2, 512, 64), shaped(2, 512, dtype=jnp.int32)
    assert notes(loss, *args, policy=policy) == "loss in 4 chunks"
    count = lambda fun: len(lowered_matmuls(jax.value_and_grad(fun, trained), *args))
    assert count(jms.autocast(loss, policy)) == count(loss)


BOTH = ("data", "model")


@needs_compiler("h100")
@pytest.mark.parametrize(
    ("spec", "batch"),
    [
        (P(), BOTH),
        (P(BOTH), BOTH),
        (P(None, BOTH), BOTH),
        (P(None, "model"), "data"),
        (P(*BOTH), "data"),
    ],
    ids=str,
)
def test_chunks_exchange_no_more_than_the_whole(spec, batch):
    head, x = shaped(1024, 32768, spec=spec), shaped(8, 8192, 1024, spec=P(batch))

    def exchanged(**options):
        gradient = jax.grad(jms.autocast(cross_entropy, "mixed_bfloat16", **options), (0, 1))
        step = lambda *args: jax.lax.with_sharding_constraint(
            gradient(*args), (head.sharding, x.sharding)
        )
        labels = shaped(8, 8192, dtype=jnp.int32, spec=P(batch))
        return sum(c.bytes for c in jms.estimate(step, head, x, labels, target="h100").collectives)

    assert exchanged() <= 1.01 * exchanged(fuse="off")


@needs_compiler("h100")
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (P("data", None, "model"), P("data", None, "model")),
        (P("data", None, "model"), P("data")),
        (P("data", "model"), P("data", "model")),
    ],
    ids=["heads", "query heads alone", "sequence"],
)
@pytest.mark.parametrize("key_heads", [2, 4])
def test_the_kernel_compiles_however_it_is_sharded(queries, keys, key_heads):
    keys = P("data") if key_heads == 2 and len(keys) == 3 else keys
    q, k = shaped(2, 2048, 8, 64, spec=queries), shaped(2, 2048, key_heads, 64, spec=keys)
    loss = lambda *args: jnp.square(jax.nn.dot_product_attention(*args, is_causal=True)).sum()
    step = jax.grad(jms.autocast(loss, "mixed_bfloat16"), (0, 1, 2))
    assert jms.estimate(step, q, k, k, target="h100").temporary_bytes < 2048**2 * 8
