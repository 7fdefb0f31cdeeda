"""Other people's clients of the inference protocol. `make test-clients` installs them."""

import json
import os
import re
import sys

import pytest

from support.programs import output
from support.servers import ROOT, SCRIPTS

pytestmark = pytest.mark.clients

PYTHON = ROOT / ".venv-clients/bin/python"
DIRECT = {**os.environ, "no_proxy": "*", "no_grpc_proxy": "127.0.0.1"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(
    ("script", "checked"),
    [
        ("with_tritonclient.py", ["tritonclient.grpc", "tritonclient.http"]),
        ("with_kserve.py", ["InferenceGRPCClient", "InferenceRESTClient"]),
    ],
)
def test_a_stock_client_over_both_carriers(server, script, checked):
    # Each has a process of its own, since both register the protocol's messages.
    printed = output(PYTHON, "-I", SCRIPTS / script, server.address, server.http, env=DIRECT)
    assert printed.split() == checked


def test_the_docs_calls_run_as_written(serve):
    server = serve()

    def run(*program, code):
        code = code.replace("127.0.0.1:50051", server.address)
        code = code.replace("http://127.0.0.1:9464", server.http)
        return output(*program, "-c", code, env=DIRECT | {"NDWIRE_ADDRESS": server.address})

    page = "docs/inference-protocol.md"
    (reply,) = map(json.loads, blocks(page, "json"))
    for version, each in enumerate(("README.md", page), 1):
        (publish,) = (code for code in blocks(each, "python") if ".publish(" in code)
        run(sys.executable, code=publish)
        (line,) = (code for code in blocks(each, "sh") if code.startswith("curl"))
        assert json.loads(run("sh", code=line)) == reply | {"model_version": str(version)}
    (triton,) = (code for code in blocks(page, "python") if "tritonclient" in code)
    assert run(PYTHON, code=triton) == "[[11. 14.]]\n"
