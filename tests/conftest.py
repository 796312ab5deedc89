import importlib.util
import os

# Where libtpu is installed, JAX would start it, and it would look for a cloud's metadata host.
# Subprocesses inherit these.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)
# The programs are tiny, so optimizing their machine code costs more time than it saves.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("MPLBACKEND", "agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "also run the tests that need the GPU and TPU compilers; the TPU's may be absent"
    parser.addoption("--compilers", action="store_true", help=text)


def pytest_configure(config):
    config.addinivalue_line("markers", "compiler(platform): compiles for a 'gpu' or a 'tpu'")
    if config.getoption("compilers") and config.getoption("numprocesses", None):
        raise pytest.UsageError("libtpu serves one process at a time. Use --compilers without -n.")


def pytest_runtest_setup(item):
    if not (marker := item.get_closest_marker("compiler")):
        return
    if not item.config.getoption("compilers"):
        pytest.skip("needs the GPU and TPU compilers, which are large: run `make test-compilers`")
    # Not every package index serves libtpu. A missing GPU compiler is still a failure.
    if marker.kwargs.get("platform") == "tpu" and not importlib.util.find_spec("libtpu"):
        pytest.skip('needs libtpu, which is not installed: pip install ".[tpu-compiler]"')
