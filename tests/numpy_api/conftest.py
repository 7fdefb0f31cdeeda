import math

import pytest

import ndwire
from ndwire._arrays.session import Session


@pytest.fixture(autouse=True, scope="module")
def remote(server):
    """The ambient client of a module's tests."""
    with ndwire.connect(server.address) as client:
        yield client


@pytest.fixture
def downloads(monkeypatch):
    """A list that gets the size of each array that is fetched from the server."""
    sizes, read = [], Session.read

    def counted(session, values, deadline):
        sizes.extend(math.prod(value.spec.shape) for value in values)
        return read(session, values, deadline)

    monkeypatch.setattr(Session, "read", counted)
    return sizes
