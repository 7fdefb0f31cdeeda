import hashlib
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndwire
from support.tenants import as_tenant, token_flag

W = np.random.default_rng(0).standard_normal((1024, 512), "f4")


def is_uploaded(server, client, name, array):
    """Puts an array, and says by the server's own count whether its bytes were sent."""

    def received():
        text = server.get("/metrics", Authorization="Bearer ada-secret")[1]
        return float(text.split("\nndwire_received_bytes_total ")[1].split()[0])

    before = received()
    client.tensors.put(name, array)
    sent = received() - before
    assert_array_equal(client.tensors.get(name).numpy(), array)
    assert sent >= array.nbytes or sent < 8192
    return sent >= array.nbytes


def with_the_same_crc(array):
    """Adds CRC-32's own polynomial to some bytes."""
    forged = array.copy()
    forged.reshape(-1).view("u1")[5000:5005] ^= np.frombuffer(b"\x41\x06\x71\xdb\x01", "u1")
    assert zlib.crc32(forged) == zlib.crc32(array)
    assert hashlib.sha256(forged).digest() != hashlib.sha256(array).digest()
    return forged


def test_only_a_tenants_own_sound_bytes_are_not_sent_again(serve, restart, tmp_path):
    flags = (token_flag(tmp_path),)
    server = serve(*flags, token="ada-secret")
    ada = server.client
    assert is_uploaded(server, ada, "a", W)
    (file,) = (server.data / "blobs").iterdir()
    assert not is_uploaded(server, ada, "a", W)
    assert not is_uploaded(server, ada, "b", np.asfortranarray(W).astype(">f4"))
    assert list((server.data / "blobs").iterdir()) == [file]
    ada.tensors.share("a", "bob")
    with as_tenant(server, "bob") as bob:
        assert is_uploaded(server, bob, "a", W)
    for other in (W.reshape(512, 1024), W.view("i4"), W[::-1], with_the_same_crc(W)):
        assert is_uploaded(server, ada, "c", other)
    ada.tensors.delete("c")

    server = restart(server, *flags, token="ada-secret")
    ada = server.client
    assert not is_uploaded(server, ada, "c", W)
    with file.open("r+b") as opened:
        opened.seek(100_000)
        opened.write(b"damage")
    assert is_uploaded(server, ada, "a", W)
    assert not is_uploaded(server, ada, "b", W)
    ada.tensors.append("a", W[:2])
    assert not is_uploaded(server, ada, "d", np.vstack([W, W[:2]]))

    server = restart(server, *flags, token="ada-secret")
    assert_array_equal(server.client.tensors.get("b").numpy(), W)
    with pytest.raises(ndwire.DataLoss):
        server.client.tensors.get("c").numpy()
