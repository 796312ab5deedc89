"""A small Llama under each usual layout of four devices."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

from jmp_scale._jaxpr import meshes
from jmp_scale._memory import sharded
from tests.helpers import normal

P = jax.P
LAYERS, WIDTH, HEADS, KEY_HEADS, HIDDEN, WORDS, LENGTH = 2, 128, 8, 2, 128, 2048, 128
SHAPES = {
    "q": (WIDTH, WIDTH),
    "k": (WIDTH, WIDTH // HEADS * KEY_HEADS),
    "v": (WIDTH, WIDTH // HEADS * KEY_HEADS),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}
# The sharding of the tokens, of a matrix that reads the stream, and of one that writes it.
LAYOUTS = {
    "data": (P("x"), P(), P()),
    "fully sharded": (P("x"), P("x"), P(None, "x")),
    "tensor": (P(), P(None, "x"), P("x")),
    "sequence": (P(None, "x"), P(), P()),
}


def weights():
    draw = lambda seed, *shape: normal(*shape, seed=seed) / shape[-2] ** 0.5
    layers = {name: draw(i, LAYERS, *shape) for i, (name, shape) in enumerate(SHAPES.items())}
    return {"embedding": normal(WORDS, WIDTH), "layers": layers, "head": draw(0, WIDTH, WORDS)}


def tokens():
    """A few words are frequent, as in text."""
    drawn = np.random.default_rng(0).zipf(1.3, (2, 4, LENGTH)) % WORDS
    return tuple(jnp.asarray(drawn, jnp.int32))


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5)


def loss(params, batch, stream=None):
    """`stream` is the sharding that a program on explicit axes has to name."""
    to_stream = functools.partial(jnp.matmul, out_sharding=stream)

    def layer(x, w):
        q, k, v = ((norm(x) @ w[name]).reshape(*x.shape[:2], -1, WIDTH // HEADS) for name in "qkv")
        x += to_stream(attend(q, k, v).reshape(x.shape), w["out"])
        return x + to_stream(jnp.tanh(norm(x) @ w["up"]), w["down"]), None

    def attend(q, k, v):
        if stream is None:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        k, v = (jnp.repeat(jax.reshard(y, P(*stream[:1])), HEADS // KEY_HEADS, 2) for y in (k, v))
        heads = jax.typeof(q).sharding.spec[2]
        k, v = jax.reshard((k, v), P(jax.typeof(q).sharding.spec[0], None, heads))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
        scores = jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    x = params["embedding"].at[batch[0]].get(out_sharding=stream)
    logits = norm(jax.lax.scan(layer, x, params["layers"])[0]) @ params["head"]
    if stream is None:
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch[1], WORDS)).mean()


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("x",), (kind,))


def shardings(layout, mesh):
    """Those of the weights and of the batch."""
    batch, reading, writing = LAYOUTS[layout]
    layers = {name: P(None, *(writing if name in ("out", "down") else reading)) for name in SHAPES}
    if mesh.explicit_axes and layout == "tensor":  # There are fewer key heads than devices.
        layers |= {"k": P(), "v": P()}
    specs = {"embedding": writing, "layers": layers, "head": reading}, (batch, batch)
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


@contextlib.contextmanager
def as_if_large():
    with (
        mock.patch.object(meshes, "_LEAST_TABLE", 1),
        mock.patch.object(sharded, "_LEAST_STREAM", 1),
    ):
        yield
