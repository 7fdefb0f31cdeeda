"""Whether requests are traced, which OpenTelemetry's standard variables decide.

OpenTelemetry is imported only if they ask for spans.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ndwire_server.base.spans import Tracer

log = logging.getLogger(__name__)

_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


class _Tracing:
    tracer: "Tracer | None" = None
    """None while no spans are sent."""


TRACING = _Tracing()


def _exporter_names() -> list[str]:
    """Names the exporters asked for. OTLP is the default only if it has been given an address."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default = "otlp" if any(map(os.environ.get, _ENDPOINTS)) else ""
    names = (os.environ.get("OTEL_TRACES_EXPORTER") or default).lower().replace(",", " ").split()
    return [name for name in names if name != "none"]


def _start() -> "Tracer | None":
    """Makes the tracer, if one is asked for. A server that cannot trace says so, and serves."""
    if not (names := _exporter_names()):
        return None
    try:
        from ndwire_server.base.spans import Tracer

        tracer = Tracer(names)
    except ImportError:
        log.warning("no spans are sent, since that needs an extra: pip install 'ndwire[tracing]'")
    except (ValueError, OSError, RuntimeError) as cause:
        log.warning("no spans are sent: %s", cause)
    else:
        log.info("spans are sent by OpenTelemetry, with the exporter %s", " and ".join(names))
        return tracer
    return None


@contextmanager
def traced_requests() -> Iterator[None]:
    """Traces requests during a `with` block, and sends the last spans as that ends."""
    tracer = TRACING.tracer = _start()
    try:
        yield
    finally:
        TRACING.tracer = None
        if tracer:
            tracer.close()
