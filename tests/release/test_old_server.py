"""What a release's server cannot do, today's SDK refuses clearly."""

import os

import numpy as np
import pytest

import ndwire

pytestmark = pytest.mark.release


def test_published_functions_need_a_newer_server(release, serve):
    folders = [str(release / "client"), str(release / "server")]
    client = serve(env={"PYTHONPATH": os.pathsep.join(folders)}).client
    # This opens a lane, on which the newer RPCs must not be sent.
    x = client.put(np.ones(1 << 18))
    for action in (
        lambda: client.functions.publish("f", lambda y: x + y, (1.0,)),
        lambda: client.functions.get("f"),
        lambda: client.functions.delete("f"),
        lambda: client.functions.share("f", "*"),
        client.functions.list,
    ):
        with pytest.raises(ndwire.Error, match="is too old for published functions; upgrade"):
            action()
    with pytest.raises(ndwire.InvalidArgument, match="unknown op 'f'"):
        client.jobs.submit("f", [1])
    assert float(x.sum()) == 1 << 18
