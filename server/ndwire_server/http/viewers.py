"""Who is looking at the dashboard, and whether a request to act really came from its page."""

from typing import NamedTuple

from tornado.httputil import HTTPHeaders

from ndwire.errors import Unauthenticated, error
from ndwire_server.access import ANONYMOUS, Access, Caller
from ndwire_server.base.requests import record_request
from ndwire_server.base.timing import Timing
from ndwire_server.http.handler import names_this_machine

_PAGE_HEADER = "Ndwire-Page"


class Question(NamedTuple):
    """A request from the dashboard, by a viewer who is known."""

    caller: Caller
    query: dict[str, str]


class Viewers:
    """Identifies viewers by the tokens that they type into the page."""

    def __init__(self, access: Access, is_insecure: bool) -> None:
        self._access, self._is_insecure = access, is_insecure

    def identify(self, headers: HTTPHeaders) -> Caller | None:
        """Returns the viewer, or None for a stranger. A wrong token is logged, and raises."""
        access = self._access
        if not access.tokens:
            is_direct = self._is_insecure or names_this_machine(headers.get("Host", ""))
            return ANONYMOUS if access.is_open and is_direct else None
        if not (authorization := headers.get("Authorization")):
            return None
        try:
            return access.tokens.identify(authorization)
        except Unauthenticated as cause:
            record_request("Dashboard", Timing(), cause.code, cause.reason or "")
            raise

    def refuse_other_sites(self, headers: HTTPHeaders) -> None:
        """Raises unless a request to act came from the dashboard itself, or from no browser.

        A form cannot add a header, and another site's script may do so only with a permission
        that this port never gives. `Origin` is not compared with `Host`, which proxies change.
        """
        site = headers.get("Sec-Fetch-Site")
        if _PAGE_HEADER not in headers or site not in (None, "same-origin"):
            raise error("CROSS_SITE", "only the dashboard's own page may ask for this")
        # A site that points its own name here passes that test, but has no token, and this
        # server has no certificate for its name.
        is_certified = bool(site) and headers.get("Origin", "").startswith("https://")
        if not (self._access.tokens or is_certified or names_this_machine(headers.get("Host", ""))):
            raise error(
                "CROSS_SITE",
                "open this page as localhost or by an IP address, or give the server --tokens",
            )
