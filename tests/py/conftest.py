import fcntl
import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before NumPy loads, or its threads would fight the other workers

import pytest
import torch

import attncc
from attncc.target import TARGETS

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
HAS_GPU = CAPABILITY in [divmod(target.capability, 10) for target in TARGETS.values()]
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an sm90 or sm100 GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests share a cache of their own, across workers too, unless the caller has named one."""
    folder = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "ATTNCC_CACHE_DIR", str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
    )


@pytest.fixture
def much_memory(tmp_path_factory):
    """For a test that takes much of the GPU's memory, which the workers share. One such test runs at a time."""
    with open(tmp_path_factory.getbasetemp().parent / "much_memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    """The simulator, then the GPU."""
    return request.param


@pytest.fixture(params=["sm90", pytest.param("sm100", marks=pytest.mark.slow), ON_GPU])
def any_device(request):
    """The simulator as each chip, then the GPU."""
    with attncc.simulation(arch=request.param if request.param in TARGETS else None):
        yield "cpu" if request.param in TARGETS else request.param


def pytest_collection_finish():
    """Spares each collection of garbage a walk over all that PyTorch has loaded, and collects less often."""
    gc.freeze()
    gc.set_threshold(500_000, 5, 5)


def pytest_runtest_logstart():
    """What outlives a test is mostly compiled kernels, which stay. So later collections need not walk over it either.

    The little that dies later is never freed, which a GPU's memory could not afford.
    """
    if not HAS_GPU:
        gc.collect()
        gc.freeze()


def pytest_runtest_logfinish():
    """A stray access kills the CUDA context. Its worker then makes way for a new one, rather than fail every test.

    The workers share one GPU, so none keeps the memory that a test has freed.
    """
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            os._exit(1)
