import pytest

import ndwire


@pytest.fixture(autouse=True, scope="module")
def remote(server):
    """The ambient client of a module's tests."""
    with ndwire.connect(server.address) as client:
        yield client
