"""A head and its cross-entropy in chunks, against float32."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmp_scale as jms
from jmp_scale._targets import api
from tests.fusion.fused import assert_like_float32, notes, tiny_blocks  # noqa: F401
from tests.helpers import needs_compiler, normal

tiny = pytest.mark.usefixtures("tiny_blocks")
V, D = 520, 16  # An argmax over fewer words is taken for a router, which stays in float32.
CHUNKED = "loss in 4 chunks"


def gathered(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def indexed(logits, labels):
    flat = jax.nn.log_softmax(logits.reshape(labels.size, -1))
    return -flat[jnp.arange(labels.size), labels.ravel()].reshape(labels.shape)


def one_hot(logits, labels):
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1)


def smoothed(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, targets)


def safe(logits, labels):
    return optax.losses.safe_softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def with_z_loss(logits, labels):
    return gathered(logits, labels) + 0.1 * jax.nn.logsumexp(logits, -1) ** 2


def per_token(logits, labels):
    return jax.vmap(jax.vmap(lambda row, label: -jax.nn.log_softmax(row)[label]))(logits, labels)


integer = optax.softmax_cross_entropy_with_integer_labels
SPELLINGS = [integer, gathered, indexed, one_hot, smoothed, with_z_loss, per_token]


def language_model(spelling, shift=False, tied=False):
    def loss(w, tokens):
        hidden = jnp.tanh(w["table"][tokens])
        logits = hidden @ w["table"].T if tied else hidden @ w["head"] + w["bias"]
        logits, labels = (logits[:, :-1], tokens[:, 1:]) if shift else (logits, tokens[:, ::-1])
        counted = labels > 3
        accuracy = jnp.mean(logits.argmax(-1) == labels)
        return (spelling(logits, labels) * counted).sum() / counted.sum(), accuracy

    return loss


def inputs(batch=2, length=16, words=V, width=D):
    shapes = {"table": (words, width), "head": (width, words), "bias": (words,)}
    tokens = np.random.default_rng(0).integers(0, words, (batch, length), np.int32)
    return {name: normal(*shape) / 2 for name, shape in shapes.items()}, tokens


@tiny
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_chunked(spelling):
    for batch, length, shift, tied in [(2, 16, False, False), (1, 17, True, True)]:
        assert notes(language_model(spelling, shift, tied), *inputs(batch, length)) == CHUNKED


@tiny
def test_a_tied_and_shifted_head_with_its_accuracy():
    loss, args = language_model(integer, shift=True, tied=True), inputs()
    assert notes(loss, *args).startswith("loss in")
    assert_like_float32(loss, *args)


@tiny
def test_ignored_labels_may_be_out_of_range():
    def loss(w, tokens):
        logits = w["table"][tokens] @ w["head"] + w["bias"]
        labels = jnp.where(tokens < 9, -100, tokens - V * (tokens % 2))
        return jnp.where(tokens < 9, 0, gathered(logits, labels))

    assert_like_float32(loss, *inputs(), policy="mixed_bfloat16")


@tiny
def test_the_plan_says_why_a_loss_is_whole():
    loss, args = language_model(integer), inputs()
    assert notes(loss, *args, recompute="off") == "loss not fused: recompute='off' keeps its logits"
    assert notes(language_model(safe), *args) == "loss not fused: it goes through custom_jvp_call"
    returned = lambda w, t: (z := w["table"][t] @ w["head"], integer(z, t))
    assert notes(returned, *args) == "loss not fused: the whole matrix is returned"
    balanced = lambda w, t: jax.nn.softmax(w["table"][t] @ w["head"]).mean((0, 1)).var()
    assert notes(balanced, *args) == "loss not fused: it mixes its rows"


@needs_compiler("h100")
@pytest.mark.parametrize(
    ("spelling", "policy"),
    [
        (integer, "mixed_bfloat16"),
        (indexed, "mixed_bfloat16"),
        (smoothed, "mixed_bfloat16"),
        (with_z_loss, "mixed_bfloat16"),
        (integer, "mixed_float16"),
    ],
)
def test_no_array_has_the_size_of_the_logits_on_an_h100(spelling, policy, monkeypatch):
    programs, summarize = [], api.summarize
    keep = lambda text, *args, **kwargs: programs.append(text) or summarize(text, *args, **kwargs)
    monkeypatch.setattr(api, "summarize", keep)
    mixed = jms.autocast(language_model(spelling, shift=True), policy)
    jms.estimate(jax.value_and_grad(mixed, has_aux=True), *inputs(4, 513, 4096, 64), target="h100")
    # Only what a kernel gives back is written to memory, and not what is inside it.
    results = re.findall(r" = (.*?) (?:fusion|custom-call)\(", programs[0])
    arrays = re.findall(r"(\w+)\[([\d,]+)\]", " ".join(results))
    size = lambda shape: math.prod(map(int, shape.split(",")))
    is_logits = lambda dtype, shape: dtype != "s8" and size(shape) >= 4 * 512 * 4096
    assert arrays and not any(is_logits(*array) for array in arrays)
