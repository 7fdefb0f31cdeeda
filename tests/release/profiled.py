"""A profile against a server that measures nothing. `test_release.py` runs it."""

import numpy as np


def test_a_profile_has_the_clients_side_and_says_what_is_missing(client, tmp_path):
    x = np.ones((600, 600))
    with client.profile() as profile:
        assert (client.put(x) + 1).sum().item() == 2 * x.size
        assert client.call("negative", 1) == -1
    profile.save(tmp_path / "trace.json")
    assert profile.total.bytes_sent > x.nbytes
    assert profile.total.wait_seconds > profile.total.compute_seconds == 0
    assert "too old for profiles" in str(profile)
