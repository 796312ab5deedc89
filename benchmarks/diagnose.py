"""The diagnostics on a real checkpoint, and the audit's memory on a deep model."""

import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp

import jmp_scale as jms
from benchmarks import workloads
from benchmarks.harness import show
from jmp_scale._cli.corpus import read_text


def t5(text):
    from benchmarks import pretrained

    params = jms.get_policy("float16").cast_to_param(pretrained.load_t5_encoder())
    ids = pretrained.tokens(pretrained.T5, text, (2, 64))
    loss = lambda params, ids: jnp.mean(pretrained.t5_encode(params, ids).astype(jnp.float32) ** 2)
    print("\nflan-t5-small's encoder, cast wholly to float16")
    print(jms.explain_overflow(loss, params, ids))
    report = jms.audit_function(loss, params, ids)
    risky = report.at_risk()
    rows = [
        (r.name, r.largest) for r in report.ranges if r.name in risky and r.kind == "activation"
    ]
    show("At risk, by the audit", ("layer", "largest activation"), rows)


def measure(what, layers=40):
    work = workloads.transformer(width=256, layers=layers, batch=8, context=128)
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # MiB on Linux
    before, start = peak(), time.perf_counter()
    if what == "audit":
        jms.audit_function(work.loss, work.params, work.batch)
    else:
        jax.block_until_ready(jax.jit(jax.grad(work.loss))(work.params, work.batch))
    print(peak() - before, time.perf_counter() - start)


def memory():
    rows = []
    for what in ("jitted gradient", "audit"):
        command = [sys.executable, "-m", __name__, what]  # A process has only one peak.
        grown, seconds = map(float, subprocess.check_output(command).split())
        rows.append((what, grown, grown / (rows[0][1] if rows else grown), seconds))
    header = ("", "MiB added to the peak", "ratio", "s")
    show("Host memory: a transformer of 40 layers, width 256, 8x128 tokens", header, rows)


def main(text=None):
    memory()
    t5(read_text(text))


if __name__ == "__main__":
    measure(sys.argv[1])
