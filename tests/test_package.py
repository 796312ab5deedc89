import ast
import doctest
import inspect
import re
import subprocess
import sys

import pytest

import jmp_scale
from tests.helpers import ROOT

LAYERS = [
    "_common",
    "_jaxpr",
    "_precision",
    "_scaling",
    "_matmul",
    "_kernels",
    "_fusion",
    "_memory",
    "_autocast",
    "_targets",
    "_diagnose",
    "_calibrate",
    "_training",
    "dynamics",
    "tuning",
    "flax",
    "_cli",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_layer_imports_only_those_below_it():
    for path in (ROOT / "jmp_scale").glob("*/**/*.py"):
        layer = LAYERS.index(path.relative_to(ROOT).parts[1])
        for name in imports(path):
            assert "jax._src" not in name, path
            if name.split(".")[0] == "jmp_scale" and LAYERS[layer] != "_cli":
                assert LAYERS.index(name.split(".")[1]) <= layer, f"{path} imports {name}"


def test_import_loads_no_flax_no_plotting_and_no_backend():
    code = """
import sys, jax, jmp_scale as jms
from jmp_scale import *
jms.get_policy("mixed_float16"), jms.DynamicLossScale(), jms.with_loss_scale()
assert not {"flax", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend is up.
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reading_a_log_loads_no_jax():
    code = "import sys, jmp_scale._cli.analyze; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_star_import_leaves_the_users_flax_alone():
    names = {}
    exec("import flax\nfrom jmp_scale import *", names)
    assert names["flax"].__name__ == "flax" and names["autocast"] is jmp_scale.autocast


def public_names():
    names = {name: getattr(jmp_scale, name) for name in jmp_scale.__all__}
    for package in (jmp_scale.dynamics, jmp_scale.flax, jmp_scale.tuning):
        prefix = package.__name__.removeprefix("jmp_scale.")
        names |= {f"{prefix}.{name}": getattr(package, name) for name in package.__all__}
    return names


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert set(re.findall(r"^::: jmp_scale\.((?!.*\._|_).*)$", page, re.M)) == set(public_names())


def test_every_public_function_has_an_example():
    functions = {name: x for name, x in public_names().items() if inspect.isfunction(x)}
    assert [name for name, function in functions.items() if ">>>" not in function.__doc__] == []


EXAMPLES = [
    example
    for name, x in public_names().items()
    if not inspect.ismodule(x)
    for example in doctest.DocTestFinder().find(x, name, globs={})
    if example.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_a_docstring_example_runs_with_only_its_own_imports(example):
    assert doctest.DocTestRunner().run(example).failed == 0
