"""Runs the tests in jmp's own wheel against this package."""

import importlib
import unittest

import pytest

import jmp_scale

DELIBERATELY_DIFFERENT = (
    "test_static_empty_trees_StaticLossScale",  # Builds a scale of zero.
    "test_dynamic_loss_scale_raises_type_error_on_int",  # Integers are converted, not warned of.
    "test_select_tree_rejects_non_scalar",  # A ValueError, not an assertion.
    "test_str",  # Reads a private table.
)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("name", ["policy_test", "loss_scale_test"])
def test_jmps_own_suite(name, monkeypatch):
    module = importlib.import_module(f"jmp._src.{name}")
    monkeypatch.setattr(module, "jmp", jmp_scale)
    suites = unittest.defaultTestLoader.loadTestsFromModule(module)
    cases = [
        c for s in suites for c in s if not c._testMethodName.startswith(DELIBERATELY_DIFFERENT)
    ]
    result = unittest.TestSuite(cases).run(unittest.TestResult())
    assert result.testsRun > 15
    assert result.failures + result.errors == []
