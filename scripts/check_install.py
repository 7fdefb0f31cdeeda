"""Installs ndwire outside the checkout, from a wheel and from a git URL, and uses each install.

The git URL gives the last commit, so it does not see uncommitted changes.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

USE = """
import subprocess, sys
from pathlib import Path
import ndwire

package = Path(ndwire.__file__).parent
assert package.is_relative_to(sys.prefix), package
for name in ("py.typed", "v1/service.proto", "v1/service_pb2_grpc.pyi"):
    assert (package / name).is_file(), name

command = [Path(sys.executable).with_name("ndwire"), "serve", "--listen=127.0.0.1:0"]
command += ["--data-dir=data", "--http=127.0.0.1:0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        with ndwire.connect(server.stdout.readline().split()[-1]) as client:
            assert client.call("matmul", [[1, 2]], [3, 4]).tolist() == [11]
    finally:
        server.terminate()
with ndwire.local() as client:
    assert client.call("matrix_rank", [[1, 2], [2, 4]]) == 1
    try:
        client.functions.publish("model", b"\\x08\\x0a")
    except ndwire.Error as cause:
        assert "`onnx` extra" in str(cause), cause
    else:
        raise AssertionError("a model was published without the onnx extra")

Path("a.zarr").mkdir(exist_ok=True)
Path("a.zarr/zarr.json").write_text("{}")
refusal = subprocess.run([command[0], "call", "negative", "a.zarr"], capture_output=True, text=True)
(line,) = refusal.stderr.splitlines()
assert "ndwire[storage]" in line, line
"""

USE_ZARR = """
import subprocess, sys, numpy, obstore, zarr, ndwire

zarr.save_array("b.zarr", numpy.array([1, 2]))
with ndwire.local() as client:
    command = [sys.executable, "-m", "ndwire.cli", "call", "negative", "b.zarr", "--json"]
    printed = subprocess.check_output([*command, "--address", client.address], text=True)
assert printed.strip() == "[-1, -2]", printed
"""

USE_MODEL = """
import numpy, onnx.parser, ndwire

text = '<ir_version: 10, opset_import: ["": 20]> g (double[n] x) => (double[n] y) { y = Relu(x) }'
with ndwire.local() as client:
    relu = client.functions.publish("relu", onnx.parser.parse_model(text).SerializeToString())
    assert relu(numpy.array([-1.0, 2.0])).tolist() == [0, 2]
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        python = folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)

        def run(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, check=True)

        def pip(*arguments: str | Path) -> None:
            run(sys.executable, "-m", "pip", "--quiet", "--python", python, *arguments)

        pip("wheel", "--no-deps", ROOT)
        wheel = next(folder.glob("*.whl"))
        for source in (wheel, f"git+{ROOT.as_uri()}"):
            pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
            run(python, "-c", USE)
            pip("uninstall", "--yes", "ndwire")
            print(f"works when installed from {source}")
        extended = f"{wheel}[onnx,storage]"
        pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", extended)
        run(python, "-c", USE_MODEL)
        print("runs a model with the onnx extra")
        run(python, "-c", USE_ZARR)
        print("reads Zarr with the storage extra")


if __name__ == "__main__":
    main()
