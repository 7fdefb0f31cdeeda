"""The semantic search example, from publishing to its README's queries."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

from support.programs import attempt, output
from support.servers import ROOT, Server

pytestmark = [pytest.mark.system, pytest.mark.download]

EXAMPLE = ROOT / "examples/semantic_search"
MODEL = "Xenova/all-MiniLM-L6-v2"
DOCUMENTS = (EXAMPLE / "documents.txt").read_text().splitlines()
QUESTION = "How do I train my dog?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("search") / "example")


@pytest.fixture(scope="module")
def service(folder):
    with Server(folder.parent) as server:
        line = [sys.executable, "publish.py", "--address", server.address]
        result = subprocess.run(line, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    return tokenizer


@pytest.fixture(scope="module")
def best(tokenizer):
    """The indices and scores that ONNX Runtime gives, with each sentence alone and unpadded."""
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids])
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, given)[0][0].mean(0)
        return mean / np.linalg.norm(mean)

    scores = np.array([embed(text) for text in DOCUMENTS]) @ embed(QUESTION)
    indices = np.argsort(-scores)[:3]
    assert DOCUMENTS[indices[0]].startswith("Puppies")
    return indices.tolist(), scores[indices]


def test_node_finds_the_documents(service, folder, best):
    env = {**os.environ, "NDWIRE_URL": service.http}
    lines = output("node", "search.js", QUESTION, cwd=folder, env=env).splitlines()
    scores, texts = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert list(texts) == [DOCUMENTS[index] for index in best[0]]
    assert_allclose(list(map(float, scores)), best[1], atol=1e-3)
    lost = attempt("node", folder / "search.js", QUESTION, cwd=folder.parent, env=env)
    assert (lost.returncode, lost.stderr) == (1, "run publish.py in this folder first\n")


def test_the_curl_pipeline_finds_them_too(service, folder, best):
    (script,) = re.findall(
        r"```sh\n(node tokenize.*?)```", (folder / "README.md").read_text(), re.S
    )
    script = script.replace("http://127.0.0.1:9464", service.http)
    reply = json.loads(output("sh", "-c", script, cwd=folder, env={**os.environ, "no_proxy": "*"}))
    found = {each["name"]: each["data"] for each in reply["outputs"]}
    assert found["indices"] == best[0]
    assert_allclose(found["scores"], best[1], atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "Où est l'HÔTEL?\tIt costs $5.50 (naïvely) \u2014 unbelievabilities…",
        f"東京 に constructor __proto__ \U0001f415 a\u200bb {'x' * 101}",
        "word " * 300,
    ],
    ids=["accents", "unknown", "long"],
)
def test_node_tokenizes_as_the_models_own_tokenizer_does(service, folder, tokenizer, text):
    request = json.loads(output("node", "tokenize.js", text, cwd=folder))
    assert request["inputs"][0]["data"] == tokenizer.encode(text).ids
