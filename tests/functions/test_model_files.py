"""ONNX files and their external weights, as the SDK and the command read them."""

import json
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

import ndwire
from ndwire import InvalidArgument
from support.servers import command

RNG = np.random.default_rng(2)
W = RNG.standard_normal((600, 500), np.float32)
BIAS = RNG.standard_normal(500, np.float32)
X = RNG.standard_normal((3, 600), np.float32)


def port(name, *shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def make_model(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def linear():
    """Has a large initializer, a small one, and a tensor in an attribute."""
    nodes = [
        helper.make_node("Constant", [], ["two"], value=numpy_helper.from_array(BIAS * 0 + 2, "c")),
        helper.make_node("Gemm", ["x", "w", "bias"], ["y"]),
        helper.make_node("Mul", ["y", "two"], ["y.twice"]),
    ]
    weights = [numpy_helper.from_array(BIAS, "bias"), numpy_helper.from_array(W, "w")]
    outputs = [port("y", "n", 500), port("y.twice", "n", 500)]
    return make_model(nodes, [port("x", "n", 600)], outputs, weights)


def check(f):
    result = f(X)
    assert_allclose(result.y, X @ W + BIAS, atol=1e-3)
    assert_allclose(result.y_twice, 2 * result.y)


@pytest.fixture
def path(tmp_path):
    """A model whose every tensor is in the file `weights` beside it."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/m.onnx"
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(linear(), path, save_as_external_data=True, **options)
    return path


def rewrite(path, **entries):
    """Changes what the model says of its large weight's place."""
    model = onnx.load(path, load_external_data=False)
    weight = model.graph.initializer[1]
    merged = {each.key: each.value for each in weight.external_data} | entries
    del weight.external_data[:]
    for key, value in merged.items():
        if value is not None:
            weight.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def test_a_model_by_its_path_or_its_bytes(client, path):
    for source in (path, str(path), linear().SerializeToString(), linear()):
        check(client.functions.publish("sdk.linear", source))
    rewrite(path, length=None)
    check(client.functions.publish("sdk.linear", path))
    with pytest.raises(InvalidArgument, match="'weights', so publish the model by its path"):
        client.functions.publish("sdk.linear", path.read_bytes())


def test_the_links_of_a_hugging_face_cache(client, path, tmp_path):
    blobs, snapshot = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/abc/onnx"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "1f"), ("weights", "2e")):
        path.with_name(name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    check(client.functions.publish("sdk.linear", snapshot / "m.onnx"))

    # A blob may be a link into the cache's own store, but not to anywhere else.
    (tmp_path / "blobs/9a").mkdir(parents=True)
    (blobs / "2e").symlink_to((blobs / "2e").rename(tmp_path / "blobs/9a/9abc"))
    check(client.functions.publish("sdk.linear", snapshot / "m.onnx"))
    (blobs / "2e").unlink()
    (blobs / "2e").symlink_to((tmp_path / "blobs/9a/9abc").rename(tmp_path / "private"))
    with pytest.raises(InvalidArgument, match="is a link that leads outside"):
        client.functions.publish("sdk.linear", snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "is outside the model's folder"),
        ({"location": "{folder}/outside"}, "is outside the model's folder"),
        ({"location": "link"}, "is a link that leads outside"),
        ({"location": "up/outside"}, "is a link that leads outside"),
        ({"location": "nothing"}, "its file 'nothing' is missing"),
        ({"location": "."}, "its file '.' is missing"),
        ({"location": "empty"}, "its file 'empty' is truncated: it has 0 bytes"),
        ({"location": None}, "names no file"),
        ({"offset": "1000000"}, "its file 'weights' is truncated"),
        ({"offset": "-4"}, "its offset must be a number of bytes, not '-4'"),
        ({"length": "12"}, r"float32\[600, 500\] takes 1200000 bytes, but its length is 12"),
    ],
)
def test_weights_that_cannot_be_read(client, path, tmp_path, entries, message):
    (tmp_path / "outside").write_bytes(path.with_name("weights").read_bytes())
    path.with_name("link").symlink_to("../outside")
    path.with_name("up").symlink_to("..")
    path.with_name("empty").touch()
    rewrite(path, **{k: v and v.format(folder=tmp_path) for k, v in entries.items()})
    with pytest.raises(InvalidArgument, match=f"m.onnx': the tensor 'w': .*{message}"):
        client.functions.publish("sdk.unread", path)


def test_files_that_are_no_model(client, tmp_path):
    whole = linear().SerializeToString()
    for name, content in {"cut": whole[:-9000], "empty": b"", "text": b"<html>Sorry"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(
            InvalidArgument, match=f"{name}': this is not an ONNX model, or it is tr"
        ):
            client.functions.publish("sdk.unread", tmp_path / name)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 << 30)
    for name, message in {"huge": "takes 3 GiB", "none": "no such file", ".": "a folder"}.items():
        with pytest.raises(InvalidArgument, match=message):
            client.functions.publish("sdk.unread", tmp_path / name)


def test_a_missing_package_is_named(client, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ndwire.Error, match=r"^[^\n]* install ndwire with its `onnx` extra$"):
        client.functions.publish("sdk.unread", path)


def test_an_input_whose_elements_decide_a_shape(client):
    inputs = [port("x", "n"), port("shape", 2, dtype=TensorProto.INT64)]
    model = make_model(
        [helper.make_node("Reshape", ["x", "shape"], ["y"])], inputs, [port("y", "a", "b")]
    )
    f, x = client.functions.publish("sdk.reshape", model), client.put(BIAS)
    for shape in ([5, 100], [100, 5], [5, 100]):
        for given in (client.put(np.array(shape)), shape):
            assert_allclose(f(x, given).numpy(), BIAS.reshape(shape))


def test_a_computed_shape(client):
    output = port("y", 1, "count", dtype=TensorProto.INT64)
    model = make_model([helper.make_node("NonZero", ["x"], ["y"])], [port("x", "n")], [output])
    f = client.functions.publish("sdk.nonzero", model)
    for x in (np.float32([0, 1, 0, 2]), np.float32([3, 0, 0, 0])):
        assert f(client.put(x)).tolist() == f(x).tolist() == [np.flatnonzero(x).tolist()]


@pytest.mark.slow
def test_a_model_of_over_2_gib(serve, tmp_path):
    rows, width = 300_000, 1024
    size, weights, nodes = 4 * rows * width, [], []
    with (tmp_path / "weights").open("wb") as file:
        for index, name in enumerate("ab"):
            file.seek((index + 1) * size - 4 * width)
            file.write(np.full(width, index + 1, np.float32).tobytes())
            weight = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[rows, width])
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights")
            weight.external_data.add(key="offset", value=str(index * size))
            weights.append(weight)
            nodes.append(helper.make_node("Gather", [name, "row"], [f"{name}_row"]))
    nodes.append(helper.make_node("Add", ["a_row", "b_row"], ["y"]))
    model = make_model(
        nodes, [port("row", 2, dtype=TensorProto.INT64)], [port("y", 2, width)], weights
    )
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    f = serve().client.functions.publish("large", tmp_path / "m.onnx")
    assert f.info.nbytes > 2**31
    assert f([0, rows - 1]).tolist() == [[0] * width, [3] * width]


def test_the_command(server, path, tmp_path):
    def run(*arguments, status=0):
        result = command(*arguments, env={"NDWIRE_ADDRESS": server.address}, cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    # An op has this name too.
    assert "x  " in run("function", "publish", "negative", path, "--batched")
    run("function", "share", "negative", "bob", "cy")
    assert "bob, cy" in run("function", "list")
    info = json.loads(run("function", "describe", "negative", "--json"))
    assert (info["batched"], info["shared_with"]) == (True, ["bob", "cy"])
    assert info["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": ["n", 600], "optional": False}
    ]

    save_file({"rows": X}, tmp_path / "x.safetensors")
    (tmp_path / "x.json").write_text(json.dumps(X.tolist()))
    run("function", "call", "negative", "x.safetensors:rows", "-o", "y.safetensors")
    assert_allclose(load_file(tmp_path / "y.safetensors")["y"], X @ W + BIAS, atol=1e-3)
    printed = run(
        "function", "call", "negative", "x=x.json", "--outputs=y", "--version=1", "--json"
    )
    assert_allclose(json.loads(printed), X @ W + BIAS, atol=1e-3)
    assert run("function", "call", "negative", "[[1]]", status=1) == (
        "ndwire: negative: the input 'x' must be float32[n, 600], not float32[1, 1]\n"
    )

    job = run("job", "submit", "negative", "x.safetensors", "--function", "--split", "--outputs=y")
    run("function", "delete", "negative")
    results = server.client.jobs.get(job.strip()).results()
    assert_allclose([result.value for result in results], X @ W + BIAS, atol=1e-3)
    assert run("function", "describe", "negative", status=1).count("\n") == 1
