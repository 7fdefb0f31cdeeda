"""Clients that have none of ndwire's code: grpcurl, and Node.js with the .proto files."""

import json
import re
import shlex

import numpy as np
import pytest
import trustme

from support.programs import attempt, output
from support.servers import ROOT, Server

pytestmark = pytest.mark.system

NODE = ROOT / "tests/system/node"
CALL = "ndwire.v1.TensorService/Call"
ADD = json.dumps(
    {
        "op": "add",
        "inputs": {name: {"tensor": {"shape": [2], "values": [1, 2]}} for name in ("x1", "x2")},
        "options": {"result_form": "RESULT_FORM_NUMBERS"},
    }
)


def values(reply):
    (result,) = json.loads(reply)["outputs"].values()
    return result["tensor"]["values"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ca = tmp_path_factory.mktemp("clients"), trustme.CA()
    leaf = ca.issue_cert("127.0.0.1")
    ca.cert_pem.write_to_path(folder / "ca")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert")
    leaf.private_key_pem.write_to_path(folder / "key")
    (folder / "tokens").write_text("ada:ada-secret\n")
    return folder


@pytest.fixture(scope="module")
def guarded(folder):
    flags = f"--tokens={folder}/tokens", f"--tls-cert={folder}/cert", f"--tls-key={folder}/key"
    with Server(folder, *flags) as server:
        yield server


def test_the_readmes_grpcurl_line(server):
    line = re.search(r"^grpcurl .*matmul.*", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    assert "127.0.0.1:50051" in line
    reply = output(*shlex.split(line.replace("127.0.0.1:50051", server.address)))
    assert values(reply) == [19, 22, 43, 50]


def test_the_grpcurl_line_for_a_jobs_results(server):
    job = server.client.jobs.submit("negative", [np.array([1.0, 2]), np.array([3.0, 4])])
    page = (ROOT / "docs/protocol.md").read_text()
    line = re.search(r"^grpcurl .*ListJobResults", page, re.MULTILINE)[0]
    line = line.replace("127.0.0.1:50051", server.address).replace("JOB_ID", job.id)
    (batch,) = json.loads(output(*shlex.split(line)))["batches"]
    assert batch["groups"][0]["outputs"][0]["tensor"]["values"] == [-1, -2, -3, -4]


def test_grpcurl_lists_and_describes_by_reflection(server):
    def grpcurl(*arguments):
        return output("grpcurl", "-plaintext", server.address, *arguments)

    ours = {f"ndwire.v1.{name}Service" for name in ("Tensor", "Store", "Job", "Admin")}
    assert set(grpcurl("list").split()) >= ours | {"grpc.health.v1.Health"}
    described = grpcurl("describe")
    assert all(f"{name} is a service" in described for name in ours)
    assert "rpc Call ( .ndwire.v1.CallRequest )" in described
    assert "string op = 1;" in grpcurl("describe", "ndwire.v1.CallRequest")


def test_grpcurl_with_a_token_over_tls(guarded, folder):
    flags = "-cacert", folder / "ca", "-H", "authorization: Bearer ada-secret", "-d", ADD
    assert values(output("grpcurl", *flags, guarded.address, CALL)) == [2, 4]


@pytest.mark.parametrize("header", [(), ("-H", "authorization: Bearer wrong")])
@pytest.mark.parametrize(
    "schema", [(), ("-import-path", ROOT / "protos", "-proto", "ndwire/v1/service.proto")]
)
def test_grpcurl_is_refused_without_a_token(guarded, folder, header, schema):
    flags = "-cacert", folder / "ca", *header, *schema, "-d", ADD
    result = attempt("grpcurl", *flags, guarded.address, CALL)
    assert result.returncode != 0
    assert "Unauthenticated" in result.stderr


def test_node_calls_an_op_with_only_the_proto_files(serve, folder):
    assert (NODE / "node_modules").is_dir(), "run scripts/install_system_tools.sh"
    server = serve(f"--tokens={folder}/tokens")
    assert json.loads(output("node", NODE / "call.js", server.address, "ada-secret")) == {
        "dtype": "DTYPE_FLOAT32",
        "shape": [2, 1],
        "values": [321, 654],
        "mismatch": "INVALID_ARGUMENT",
    }
    assert "UNAUTHENTICATED" in attempt("node", NODE / "call.js", server.address).stderr
