import re

import pytest

from tests.helpers import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})


def test_the_readme_links_to_files_that_exist():
    """MkDocs checks the manual's own links."""
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_the_readme_trains_as_float32_does_with_three_changed_lines():
    (mixed,) = EXAMPLE.findall((ROOT / "README.md").read_text())
    plain = mixed
    for ours, theirs in {
        r"jms\.with_loss_scale\((.*)\)": r"\1",
        r"jms\.autocast\(loss_fn, .*\)": "loss_fn",
        r"jms\.value_and_scaled_grad\(loss_fn, state\)": "jax.value_and_grad(loss_fn)",
    }.items():
        plain = re.sub(ours, theirs, plain)
    assert "jms." not in plain
    ours, theirs = {}, {}
    exec(mixed, ours)
    exec(plain, theirs)
    assert ours["loss"] < ours["y"].var() / 10
    assert float(ours["loss"]) == pytest.approx(float(theirs["loss"]), rel=0.1)
