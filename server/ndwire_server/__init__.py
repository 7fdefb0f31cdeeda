"""The ndwire server. Internal: run it with `ndwire serve` or `ndwire.local()`."""
