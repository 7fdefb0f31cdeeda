"""ONNX models as sources of functions. It needs the `onnx` extra, so import it only to use it."""

from ndwire_server.onnx.publishing import prepare
from ndwire_server.onnx.source import OnnxSource

__all__ = ["OnnxSource", "prepare"]
