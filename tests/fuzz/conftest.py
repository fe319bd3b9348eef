import pytest

from tests.fuzz.checked import fake_cluster


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with fake_cluster():
        yield
