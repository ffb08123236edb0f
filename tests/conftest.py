import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from numba_fa.compiler import cubins
from numba_fa.compiler.toolchain import missing_packages
from numba_fa.engine.program import forget_programs
from numba_fa.plan.families import FAMILIES
from numba_fa.runtime.availability import why_no_gpu
from numba_fa.runtime.faults import raise_recorded_fault
from numba_fa.spec import call

from .support import skip_unless_gpu_runs

# The processes of one run share a GPU, and JAX would otherwise claim most of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# They share the cores too. With a BLAS thread on each core in each, the reference crawls.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("TQDM_DISABLE", None)  # a test reads autotune's progress bar
gc.set_threshold(200_000)  # Numba and the simulator make millions of objects that stay a while

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Not the user's cache, but one that later runs can use again.
    os.environ.setdefault("NUMBA_FA_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "cubins"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")
    if item.get_closest_marker("compiler") and missing_packages():
        pytest.skip(f"needs the CUDA compiler: no {', '.join(missing_packages())}")


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["simple", "mma", "wgmma"])
def kernel(request):
    if request.node.get_closest_marker("gpu"):
        skip_unless_gpu_runs(request.param)
    return request.param


@pytest.fixture
def adds_dq(monkeypatch):
    """Make even short sequences add up dQ atomically, unless the call is deterministic."""
    for family in FAMILIES.values():
        monkeypatch.setattr(family, "fewest_keys_to_add", lambda *_: 0)
    forget_programs()
    yield
    forget_programs()


@pytest.fixture
def set_backward_config(monkeypatch):
    """A function that replaces the choice of the backward pass's config, given the forward's."""
    call.backward_of.cache_clear()
    yield lambda choose: monkeypatch.setattr(call, "backward_config", choose)
    call.backward_of.cache_clear()


@pytest.fixture
def unchecked(monkeypatch):
    """Leave lengths and pages to the kernels in the simulator too, as they are on a GPU."""
    monkeypatch.setenv("NUMBA_FA_CHECK", "0")


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    """A fault fails the test that caused it, and not the next."""
    yield
    raise_recorded_fault()


@pytest.fixture(autouse=True)
def _no_workers_for_gpu_tests(request, monkeypatch):
    """The test processes already fill the cores, and most guesses at later kernels go unused."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(cubins, "compile_ahead", lambda kernels: None)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(request):
    torch = pytest.importorskip("torch")
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return torch


@pytest.fixture
def jax(request):
    jax = pytest.importorskip("jax")
    if request.node.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for CUDA")
    return jax
