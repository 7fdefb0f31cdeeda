"""The images' health check: asks for /healthz where the server's own variables put it."""

import http.client
import os
import ssl
import sys

WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def main() -> str | None:
    """What is wrong, if anything."""
    host, _, port = os.environ["NDWIRE_HTTP"].rpartition(":")
    if not host:
        return "the health check needs NDWIRE_HTTP to be HOST:PORT"
    address = f"{WILDCARDS.get(host, host)}:{port}"
    connection = http.client.HTTPConnection(address, timeout=4)
    if os.environ.get("NDWIRE_HTTP_TLS", "").lower() in ("1", "true", "t", "yes", "y", "on"):
        # The certificate is for the server's public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, timeout=4, context=context)
    try:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as cause:
        return f"{address} does not answer: {cause}"
    return None if status == 200 else f"/healthz answers {status}"


if __name__ == "__main__":
    sys.exit(main())
