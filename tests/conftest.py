import pytest
from hypothesis import settings

pytest.register_assert_rewrite("parity")

settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=50)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    from ranks import close_pools

    yield
    close_pools()
