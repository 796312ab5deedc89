"""Attention and losses, put together at random from what real models do."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax

B, N, H, CLASSES = 2, 2, 8, 40
LOWEST = float(np.finfo(np.float32).min)
KEY = jax.random.key(0)


def _grid(s):
    return jnp.arange(s.shape[-2])[:, None], jnp.arange(s.shape[-1])


def _column(x):
    return x[:, None, None, None]


@jax.jit
def _jitted_mask(documents):
    rows, keys = _grid(documents[:, None] * documents[:, :, None])
    return ((documents[:, None] == documents[:, :, None]) & (keys <= rows))[:, None]


MASKS = {
    "causal": lambda i, j, d: j <= i,
    "strict": lambda i, j, d: j < i,
    "window": lambda i, j, d: (j <= i) & (i - j < 9),
    "local": lambda i, j, d: jnp.abs(i - j) < 6,
    "constant": lambda i, j, d: np.tri(len(i), len(j), 3, dtype=bool),
    "lengths": lambda i, j, d: j < _column(d["lengths"]),
    "left padding": lambda i, j, d: (j <= i) & ~(j < _column(d["lengths"])),
    "rows": lambda i, j, d: (i < _column(d["lengths"])) & (j <= i),
    "prefix": lambda i, j, d: (j <= i) | (j < _column(d["lengths"])),
    "packed": lambda i, j, d: _jitted_mask(d["documents"]),
    "given": lambda i, j, d: d["mask"] > 0,
}
APPLICATIONS = {
    "where lowest": lambda s, m: jnp.where(m, s, LOWEST),
    "where -1e9": lambda s, m: jnp.where(m, s, -1e9),
    "where -2": lambda s, m: jnp.where(~m, -2.0, s),
    "add lowest": lambda s, m: s + jnp.where(m, 0, LOWEST / 4),
    "add -30": lambda s, m: s - 30 * (1 - jnp.asarray(m, jnp.float32)),
}
STEPS = {
    "bias": lambda s, w, d: s + w["bias"],
    "table": lambda s, w, d: s + w["table"][:, jnp.clip(jnp.subtract(*_grid(s)), -4, 3) + 4],
    "flat": lambda s, w, d: s + w["table"][0, d["mask"][0].reshape(-1)].reshape(s.shape[-2:]),
    "slopes": lambda s, w, d: s - jnp.logspace(-2, -1, N)[:, None, None] * _grid(s)[1],
    "noise": lambda s, w, d: s + jax.random.gumbel(KEY, s.shape[-2:]),
    "cap": lambda s, w, d: 4 * jnp.tanh(s / 4),
    "scale": lambda s, w, d: s / 1.5,
    "temperature": lambda s, w, d: s * jax.nn.sigmoid(d["labels"][:, :1, None, None] / 9),
    "jitted": lambda s, w, d: jax.jit(lambda s, b: s + jnp.sin(b))(s, w["bias"]),
    "relaid": lambda s, w, d: (s.reshape(-1, *s.shape[2:]) + w["bias"][0]).reshape(s.shape),
}


def _sink(s, w, d):
    column = jnp.broadcast_to(w["table"][:, :1, None], (*s.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([s, column], -1))[..., :-1]


def _by_hand(s, w, d):
    weights = jnp.exp(s - jax.lax.stop_gradient(s.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def _dropout(shape):
    kept = lambda s: jax.random.bernoulli(KEY, 0.8, s.shape[shape:])
    return lambda s, w, d: jnp.where(kept(s), jax.nn.softmax(s) / 0.8, 0)


SOFTMAXES = {
    **{f"plain {i}": lambda s, w, d: jax.nn.softmax(s) for i in range(6)},
    "by hand": _by_hand,
    "where": lambda s, w, d: jax.nn.softmax(s, where=_grid(s)[1] < _column(d["lengths"] + 1)),
    "sink": _sink,
    "dropout": _dropout(0),
    "shared dropout": _dropout(-1),
}


def _mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def _other(w):
    return jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", w["k"], w["v"]) / 3)


ENDINGS = {
    **{f"plain {i}": lambda p, s, w: _mix(p, w["v"]) for i in range(5)},
    "shared values": lambda p, s, w: _mix(p, w["k"]),
    "summed heads": lambda p, s, w: jnp.einsum("bhqk,bkhd->bqd", p, w["v"]),
    "two values": lambda p, s, w: (_mix(p, w["v"]), _mix(p, w["q"])),
    "differential": lambda p, s, w: _mix(p - 0.3 * _other(w), w["v"]),
    "distilled": lambda p, s, w: (_mix(p, w["v"]), jnp.square(p - _other(w)).sum()),
    "largest": lambda p, s, w: (_mix(p, w["v"]), jax.lax.stop_gradient(p.max((0, 2, 3)))),
    "returned": lambda p, s, w: (_mix(p, w["v"]), p),
    "stacked": lambda p, s, w: jax.nn.dot_product_attention(_mix(p, w["v"]), w["k"], w["v"]),
}


def _inner_gradient(fun):
    def total(w, d):
        return sum(jnp.hypot(x, 1).sum() for x in jax.tree.leaves(fun(w, d)))

    return lambda w, d: jax.grad(total)(w, d)["q"]


def _scanned(fun):
    return lambda w, d: jax.lax.map(lambda x: fun({**w, "q": w["q"] * x}, d), jnp.array([1, 0.5]))


def _mapped(fun):
    return lambda w, d: jax.vmap(lambda x: fun({**w, "q": w["q"] * x}, d))(jnp.array([1, 0.5]))


WRAPPERS = {
    **{f"plain {i}": lambda fun: fun for i in range(4)},
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": _scanned,
    "vmap": _mapped,
    "inner gradient": _inner_gradient,
}


class Draws:
    """Picks from tables, and keeps the names for a failure's message."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), []

    def __call__(self, table):
        self.names.append(self.random.choice(list(table)))
        return table[self.names[-1]]

    def masking(self):
        mask, apply = self(MASKS), self(APPLICATIONS)
        return lambda s, w, d: apply(s, mask(*_grid(s), d))


def attention(draw):
    steps = [draw(STEPS) for _ in range(draw.random.choice([0, 0, 1, 2]))]
    steps += [draw.masking() for _ in range(draw.random.choice([0, 1, 1, 1, 2]))]
    draw.random.shuffle(steps)
    softmax, ending, is_cosine = draw(SOFTMAXES), draw(ENDINGS), draw.random.random() < 0.15

    def fun(w, d):
        unit = lambda x: 2 * x / jnp.linalg.norm(x, axis=-1, keepdims=True) if is_cosine else x
        s = jnp.einsum("bqhd,bkhd->bhqk", unit(w["q"]), unit(w["k"])) / 3
        for step in steps:
            s = step(s, w, d)
        return ending(softmax(s, w, d), s, w)

    return fun


HEADS = {
    "plain": lambda x, w: x @ w["head"],
    "tied": lambda x, w: x @ w["embedding"].T,
    "bias": lambda x, w: x @ w["head"] + w["head"][0],
    "adapted": lambda x, w: x @ jax.lax.stop_gradient(w["head"]) + x @ w["down"] @ w["head"][:4],
    "capped": lambda x, w: 5 * jnp.tanh(x @ w["head"] / 5),
    "jitted": lambda x, w: jax.jit(jnp.matmul)(x, w["head"]),
    "flattened": lambda x, w: (x.reshape(-1, N * H) @ w["head"]).reshape(B, -1, CLASSES),
}


def _cross_entropy(z, y, w):
    return optax.softmax_cross_entropy_with_integer_labels(z, y)


def _distilled(z, y, w):
    teacher = jax.lax.stop_gradient(w["k"].reshape(B, -1, N * H) @ w["embedding"].T)
    return optax.kl_divergence(jax.nn.log_softmax(z / 2), jax.nn.softmax(teacher / 2))


def _allowed(z, y, w):
    logs = jax.nn.log_softmax(z, where=jnp.arange(CLASSES) < CLASSES - 3)
    return -jnp.take_along_axis(logs, y[..., None], -1)[..., 0]


TOKEN_LOSSES = {
    "integer labels": _cross_entropy,
    "one-hot": lambda z, y, w: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, CLASSES)),
    "shifted": lambda z, y, w: _cross_entropy(z[:, :-1], y[:, 1:], w),
    "z-loss": lambda z, y, w: _cross_entropy(z, y, w) + 0.1 * jax.nn.logsumexp(z, -1) ** 2,
    "focal": lambda z, y, w: jnp.square(1 - jnp.exp(-_cross_entropy(z, y, w))),
    "distilled": _distilled,
    "where": _allowed,
}


def _ignoring(each, z, is_counted, w):
    return jnp.where(is_counted, each, 0).sum() / is_counted.sum()


REDUCTIONS = {
    "mean": lambda each, z, m, w: each.mean(),
    "ignored labels": _ignoring,
    "by example": lambda each, z, m, w: ((each * m).sum(1) / m.sum(1)).mean(),
    "learned weights": lambda each, z, m, w: (each * jnp.exp(w["table"][:, :1])).mean(),
    "preference": lambda each, z, m, w: jax.nn.softplus(each[0].mean() - each[1].mean()),
    "each token too": lambda each, z, m, w: (each.mean(), each),
    "two terms": lambda each, z, m, w: (each.mean() + jnp.square(z).mean(), each.sum()),
    "with a penalty": lambda each, z, m, w: each.mean() + jnp.square(w["head"]).mean(),
    "largest logit": lambda each, z, m, w: (each.sum(), jax.lax.stop_gradient(z.max())),
}


def loss(draw):
    head, per_token, reduction = draw(HEADS), draw(TOKEN_LOSSES), draw(REDUCTIONS)

    def fun(w, d):
        logits = head(w["q"].reshape(B, -1, N * H), w)
        each = per_token(logits, d["labels"], w)
        return reduction(each, logits, d["labels"][:, : each.shape[1]] > 5, w)

    return fun


def case(seed):
    """A function of weights and data, those two, and what was drawn."""
    draw, rng = Draws(seed), np.random.default_rng(seed)
    length = draw.random.choice([24, 24, 21])
    fun = (attention if draw.random.random() < 0.65 else loss)(draw)
    shapes = dict.fromkeys("qkv", (B, length, N, H)) | {"bias": (N, length, length)}
    weights = {name: rng.normal(size=shape) for name, shape in (shapes | {"table": (N, 8)}).items()}
    heads = {"head": (N * H, CLASSES), "embedding": (CLASSES, N * H), "down": (N * H, 4)}
    weights |= {name: rng.normal(size=shape) / 4 for name, shape in heads.items()}
    data = {
        "lengths": np.array([draw.random.choice([0, 5]), 17]),
        "documents": np.sort(rng.integers(0, 3, (B, length))),
        "mask": rng.integers(0, 3, (B, 1, length, length)),
        "labels": rng.integers(0, CLASSES - 3, (B, length)),
    }
    return draw(WRAPPERS)(fun), *jax.tree.map(jnp.asarray, (weights, data)), draw.names
