import json
import re

import pytest

from jmp_scale import dynamics
from jmp_scale._cli import corpus, demo, savings
from jmp_scale._cli.main import main
from tests.helpers import needs_compiler


def test_the_demo_trains_and_logs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(savings, "missing_compiler", lambda target: "No compiler.")
    text, log = tmp_path / "text.txt", tmp_path / "log.jsonl"
    text.write_text("[bold]plain\x1b[31m words\n" * 100)
    widths = "--master-bits", "24", "--moment-bits", "8"
    assert main(["demo", str(text), "--steps", "30", "--log", str(log), *widths]) == 0
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [r["step"] for r in records] == list(range(30))
    assert records[-1]["val_loss"] < records[0]["loss"] / 4
    assert {"learning_rate", "loss_scale", "skipped", "grad_norm", "throughput"} < set(records[0])
    out = capsys.readouterr().out
    assert "mixed_float16" in out and "float32" in out and "[bold]" in out
    assert "\x1b" not in out
    # With float32 gradients, 8-bit moments give 9.25 bytes. Here 31% of the weights have no shape
    # for groups and take 11, and 6% are in small leaves and take 15.
    assert re.search(r"moment_bits=8 .* 10\.[01]\d *\nfloat32 .* 16\.00", out)
    assert out.endswith('pip install ".[gpu-compiler]"\n')


@needs_compiler("h100")
def test_the_demo_ends_with_an_accelerators_savings(capsys, monkeypatch):
    monkeypatch.setattr(demo, "LAYERS", 1)
    assert main(["demo", "--policy", "mixed", "--steps", "2"]) == 0
    *_, title, _blank, _header, _rule, mixed, full, ratios = capsys.readouterr().out.splitlines()
    assert "h100" in title and "compiled, not run" in title
    assert mixed.startswith("mixed (bfloat16)") and full.startswith("float32")
    assert all(0.1 < float(ratio) < 1 for ratio in ratios.split()[-2:])


def test_the_default_text_is_prose():
    text = corpus.read_text(None)
    assert len(text) > 50_000 and "  " not in text and "+--" not in text
    assert sum(word.rstrip(",.").isalpha() for word in text.split()) > 0.9 * len(text.split())


@pytest.mark.parametrize("name", ["float8_rowwise", "int8", "mxfp8", "nvfp4"])
def test_the_command_line_names_each_recipe(name, monkeypatch):
    monkeypatch.setattr(demo, "run", lambda args: args.policy)
    assert main(["demo", "--policy", name]) == f"mixed_{name}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "empty"), (bytes(range(256)) * 9, "binary"), (b"hi", "short")],
    ids=["missing", "empty", "binary", "short"],
)
def test_a_bad_file_gets_one_line(content, cause, tmp_path, capsys):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and str(path) in line


@pytest.mark.parametrize(
    ("options", "characters", "verdict"),
    [
        ({"learning_rate": 1e4, "steps": 30}, 20_000, {"status": "diverging"}),
        ({"learning_rate": 0.0, "steps": 30}, 20_000, {"status": "plateau"}),
        ({"steps": 120}, 1000, {"overfitting": True}),
    ],
    ids=["diverge", "stall", "overfit"],
)
def test_its_own_bad_runs_are_recognised(options, characters, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "WIDTH", 48)
    monkeypatch.setattr(demo, "LAYERS", 1)
    records, log = [], tmp_path / "log.jsonl"
    text = corpus.Corpus.of(corpus.read_text(None)[:characters])
    demo.train(text, "mixed_float16", on_step=records.append, **{"learning_rate": 0.02, **options})
    log.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert verdict.items() <= dynamics.analyze(*dynamics.read_log(log)).to_dict().items()
