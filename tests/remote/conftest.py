import pytest

import ndwire


@pytest.fixture
def remote(server):
    """A client of its own, as the ambient one. Its session ends with the test."""
    with ndwire.connect(server.address) as client:
        yield client
