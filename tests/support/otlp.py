"""A receiver of spans on loopback, which speaks OTLP by gRPC and by HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.servers import eventually


class Received(NamedTuple):
    span: Any
    attributes: dict
    resource: dict
    headers: dict


def _plain(pairs):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in pairs}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    """`grpc` and `http` are its two endpoints, and `spans` is what either has taken."""

    def __init__(self):
        self.spans, self.paths = [], set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.paths.add(self.path)
                request = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
                receiver._keep(request, self.headers.items())
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def Export(self, request, context):
        self._keep(request, context.invocation_metadata())
        return trace_service_pb2.ExportTraceServiceResponse()

    def _keep(self, request, headers):
        headers = {name.lower(): value for name, value in headers}
        self.spans += [
            Received(span, _plain(span.attributes), _plain(group.resource.attributes), headers)
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def find(self, name, **attributes):
        """Waits for the spans with this name and these `ndwire.` attributes."""
        wanted = {f"ndwire.{key}": value for key, value in attributes.items()}.items()

        def matching():
            return [x for x in self.spans if x.span.name == name and wanted <= x.attributes.items()]

        eventually(matching)
        return matching()

    def children(self, parent):
        return [each for each in self.spans if each.span.parent_span_id == parent.span.span_id]

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0).wait()
