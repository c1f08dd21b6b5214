import gc

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("parity")

settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=50)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the libraries that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    from ranks import close_pools

    yield
    close_pools()
