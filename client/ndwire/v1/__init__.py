"""Messages and stubs generated from `protos/ndwire/v1` by `make protos`."""
