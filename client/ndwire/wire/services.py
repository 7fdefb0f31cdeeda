"""The gRPC services and their methods. A method's name is unique across all of the services."""

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from ndwire.v1 import (
    admin_service_pb2,
    file_service_pb2,
    function_service_pb2,
    job_service_pb2,
    lane_service_pb2,
    service_pb2,
    store_service_pb2,
    tunnel_service_pb2,
)

MAX_REQUEST_BYTES = 64 << 20
FEATURE_LEVEL = 1
"""What this version gives as `OpenSessionResponse.feature_level`."""

SERVICES: dict[str, ServiceDescriptor] = {
    name: service
    for file in (
        service_pb2,
        store_service_pb2,
        function_service_pb2,
        file_service_pb2,
        job_service_pb2,
        admin_service_pb2,
        lane_service_pb2,
        tunnel_service_pb2,
    )
    for name, service in file.DESCRIPTOR.services_by_name.items()
}

METHODS: dict[str, MethodDescriptor] = {
    method.name: method for service in SERVICES.values() for method in service.methods
}
PATHS = {name: f"/{each.containing_service.full_name}/{name}" for name, each in METHODS.items()}
