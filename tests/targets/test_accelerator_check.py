"""`make accelerator-check` keeps working where there is no accelerator."""

import importlib.util
import re
import sys
import time

import jmp_scale as jms
from benchmarks import models
from benchmarks.accelerator import attention, checks, numerics, parts, workloads

DECODER = {"layers": 1, "width": 32, "head_width": 16, "vocabulary": 64, "context": 16}


def test_the_numerics_pass_and_a_missing_torch_is_named(capfd, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "torch" else find(n))
    assert parts.main(["numerics", "torch"]) == []
    out = capfd.readouterr().out
    assert len(re.findall(r" ok$", out, re.MULTILINE)) == 12
    assert "torch is not installed" in out and "no accelerator" in out


def test_a_workload_is_checked_timed_and_estimated(capsys, monkeypatch):
    monkeypatch.setitem(checks.ERROR_LIMITS, "bfloat16", 1e-3)  # No rounding is that small.
    peers = {"torch.amp bfloat16": 0.25}
    (failure,) = workloads.workload(models.Unrolled(**DECODER | {"layers": 0}), ["bfloat16"], peers)
    assert failure.startswith("Unrolled in bfloat16 is off by")
    timed, estimated = capsys.readouterr().out.split("estimate for cpu")
    assert re.search(r"^torch.amp bfloat16 +250 ", timed, re.MULTILINE)
    # For the attached device, the estimate's compiler is the real one.
    assert re.search(r"^float32 +1 ", estimated, re.MULTILINE)


def test_a_part_that_hangs_or_dies_is_reported():
    assert "was stopped" in parts.isolated(0.1, time.sleep, 600)[1]
    assert parts.isolated(600, sys.exit, 3) == ([], "ended with status 3")


def test_attention_is_checked_and_timed(capsys, monkeypatch):
    monkeypatch.setitem(checks.ERROR_LIMITS, "bfloat16", 1e-3)
    failures = list(attention.attention(list(attention.attention_cases(16))[:1]))
    assert len(failures) == 3 and "with fuse=auto is off by 0.00" in failures[-1]
    assert re.search(r"^fuse=portable .* FAILED$", capsys.readouterr().out, re.MULTILINE)


def test_a_recipe_is_checked(capsys, monkeypatch):
    monkeypatch.setitem(numerics.RECIPE_LIMITS, "int8", 1e-3)
    (failure,) = numerics.recipes(["int8"], [(16, 32, 16)], [], 0)
    assert failure.startswith("int8, 16x32x16, against float64: 0.00")
    assert re.search(r"hide an infinity +0 +0 +ok$", capsys.readouterr().out, re.MULTILINE)


def test_an_estimate_that_fails_leaves_the_timings(capsys, monkeypatch):
    def broken(*args, **options):
        raise SystemError("no compiler")

    monkeypatch.setattr(jms, "estimate", broken)
    _, model, names = parts.job_for("Llama1B", True, [])
    (failure,) = workloads.beside_expert(model, names)
    assert failure == "Llama1B: estimate raised SystemError('no compiler')"
    assert re.search(r"^bfloat16 +[\d.]+ .* ok$", capsys.readouterr().out, re.MULTILINE)
