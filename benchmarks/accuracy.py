"""Error against float32 on real checkpoints. It downloads them from the Hugging Face hub."""

import jax
import jax.numpy as jnp
import optax

import jmp_scale as jms
from benchmarks import pretrained
from benchmarks.harness import show
from jmp_scale._cli.corpus import read_text


def error(actual, expected):
    difference = optax.tree.sub(jms.cast_to_full(actual), expected)
    return f"{optax.tree.norm(difference) / optax.tree.norm(expected):.3%}"


def exactly(fun):
    """An accelerator's default float32 matmul is itself reduced, so references ask for more."""

    def reference(*args):
        with jax.default_matmul_precision("highest"):
            return fun(*args)

    return reference


def cast_whole(fun):
    return lambda params, ids: jms.cast_to_full(fun(optax.tree.cast(params, jnp.float16), ids))


def t5(text):
    args = pretrained.load_t5_encoder(), pretrained.tokens(pretrained.T5, text, (2, 64))
    encode = pretrained.t5_encode
    modes = {
        "float16": jms.autocast(encode, "mixed_float16"),
        "float16, per-matmul": jms.autocast(encode, "mixed_float16", per_matmul_scale=True),
        "bfloat16": jms.autocast(encode, "mixed_bfloat16"),
        "whole-model cast to float16": cast_whole(encode),
    }
    expected = jax.jit(exactly(encode))(*args)
    rows = [(name, error(jax.jit(fun)(*args), expected)) for name, fun in modes.items()]
    show("flan-t5-small's encoder output, 2x64 tokens", ("", "error"), rows)


def gradient(fun, params, ids):
    """The gradient as a function of the loss's scale, which is taken out again."""
    grad = jax.jit(jax.grad(lambda params, ids, k: k * fun(params, ids)))
    return lambda k: optax.tree.scale(1 / k, grad(params, ids, k))


def gradient_errors(repo, loss, params, ids, modes):
    expected, rows = gradient(exactly(loss), params, ids)(1.0), []
    for name, (fun, factors) in modes.items():
        at = gradient(fun, params, ids)
        rows += [(name, k, error(at(k), expected)) for k in factors]
    title = "{}'s gradient, {}x{} tokens".format(repo, *ids.shape)
    show(title, ("", "loss times", "error"), rows)


def short_text(repo, loss, params, text, names):
    modes = {
        "float16": (jms.autocast(loss, "mixed_float16"), (4096.0, 1.0)),
        "bfloat16": (jms.autocast(loss, "mixed_bfloat16"), (1.0,)),
        "float16, per-matmul": (
            jms.autocast(loss, "mixed_float16", per_matmul_scale=True),
            (1e-12, 1.0, 1e12),
        ),
        "float8": (jms.autocast(loss, "mixed_float8"), (1.0,)),
        "whole-model cast to float16": (cast_whole(loss), (4096.0,)),
    }
    modes = {name: modes[name] for name in names or modes}
    gradient_errors(repo, loss, params, pretrained.tokens(repo, text, (2, 64)), modes)


def long_text(repo, loss, params, text):
    """At this length attention is fused."""
    modes = {
        f"bfloat16, fuse={fuse}": (jms.autocast(loss, "mixed_bfloat16", fuse=fuse), (1.0,))
        for fuse in ("auto", "off")
    }
    gradient_errors(repo, loss, params, pretrained.tokens(repo, text, (1, 1024)), modes)


def main(text=None):
    text = read_text(text)
    t5(text)
    for repo, loss, load, names in (
        (pretrained.GPT2, pretrained.gpt2_loss, pretrained.load_gpt2, None),
        # Its 30 layers are slow to compile, so it gets only two modes.
        (pretrained.SMOLLM2, pretrained.smollm2_loss, pretrained.smollm2, ("float16", "bfloat16")),
    ):
        params = load()
        short_text(repo, loss, params, text, names)
        long_text(repo, loss, params, text)
