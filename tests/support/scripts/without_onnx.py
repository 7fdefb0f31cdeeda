"""A server that was installed without the `onnx` extra."""

import sys

from ndwire.cli import main

sys.modules["onnx"] = None
sys.exit(main())
