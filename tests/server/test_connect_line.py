"""The line that the dashboard offers is run as it stands, with what its notes ask for."""

import json
import re

import pytest
import trustme

from ndwire_server.certificates import Certificates
from ndwire_server.http.connecting import connection


def run(line):
    names = {}
    exec(line, names)
    return names["client"]


def issue(ca, path, *names):
    ca.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(path)
    return path


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text("ada:ada-secret\n")
    return tmp_path / "tokens"


@pytest.mark.parametrize("is_unix", [False, True])
def test_with_tokens_and_mutual_tls(serve, tmp_path_factory, tokens, monkeypatch, is_unix):
    ca, folder = trustme.CA(), tmp_path_factory.mktemp("c")
    ca.cert_pem.write_to_path(folder / "ca")
    # It is not good for the address that the server listens on.
    pem = issue(ca, folder / "server", "*.gpu.invalid", "gpu.invalid", "localhost")
    flags = f"--tls-cert={pem}", f"--tls-key={pem}", f"--tls-client-ca={folder / 'ca'}"
    listen = f'unix:{folder}/é "s' if is_unix else "127.0.0.1:0"
    server = serve(*flags, f"--tokens={tokens}", listen=listen)
    found = json.loads(server.get("/_dashboard/snapshot")[1])["connection"]
    own = issue(ca, folder / "ada", "ada.invalid")
    values = {"TOKEN": "ada-secret", "TLS_CA": folder / "ca"}
    values |= {"TLS_CLIENT_CERT": own, "TLS_CLIENT_KEY": own}
    for name in re.findall(r"NDWIRE_(\w+)", " ".join(found["notes"])):
        monkeypatch.setenv(f"NDWIRE_{name}", str(values[name]))
    with run(found["line"]) as client:
        assert client.call("add", 1, 2) == 3


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_a_wildcard_becomes_the_pages_host(server, wildcard):
    # No test listens beyond loopback, so only the address is a wildcard's.
    address = server.address.replace("127.0.0.1", wildcard)
    with run(connection(address, "127.0.0.1", False, None).line) as client:
        assert client.address == server.address
        assert client.call("add", 1, 2) == 3


@pytest.mark.parametrize(
    ("page_host", "names", "arguments"),
    [
        ("gpu.invalid", [], '"gpu.invalid:7", insecure=True'),
        ("[::1]", [], '"[::1]:7"'),
        ("0.0.0.0", [], '"localhost:7"'),
        ("a.gpu.invalid", ["localhost", "*.gpu.invalid"], '"a.gpu.invalid:7", tls=True'),
        ("b.a.gpu.invalid", ["*.gpu.invalid", "::1", "c.invalid"], '"c.invalid:7", tls=True'),
        ("[::1]", ["localhost", "::1"], '"[::1]:7", tls=True'),
    ],
)
def test_hosts_and_options_for_a_wildcard(tmp_path, page_host, names, arguments):
    pem = issue(trustme.CA(), tmp_path / "pem", *names) if names else None
    found = connection("0.0.0.0:7", page_host, True, pem and Certificates(pem, pem, None))
    assert found.line.endswith(f"connect({arguments})")
