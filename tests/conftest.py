import gc
import os

import forks
import pytest
import thinning
import torch
from hypothesis import settings

pytest.register_assert_rewrite("parity")

torch.set_num_threads(1)  # the tensors are tiny, and idle threads spin on the cores that the ranks need
# Vector kernels for the CPU take far longer to compile, and the search for them starts several interpreters.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=50)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", thinning.MARK)


@pytest.hookimpl(tryfirst=True)  # before -k, so that a choice of tests does not change the cases
def pytest_collection_modifyitems(items):
    spare = thinning.spare_cases(items)
    items[:] = [item for item in items if item not in spare]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the libraries that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    from ranks import close_pools

    yield
    close_pools()
    forks.stop_servers()


@pytest.fixture
def quick_starts():
    with forks.quick_starts():
        yield
