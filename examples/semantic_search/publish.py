"""Publishes a semantic search service: `embed` is MiniLM, and `nearest` is a top-k over documents.

    pip install huggingface-hub onnx 'tokenizers<1'
    python examples/semantic_search/publish.py

The model, about 90 MB, is downloaded on the first run. Clients need the vocabulary and the
documents' text, so this writes them to search-index.json in the current folder.
"""

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx.helper import make_node, make_tensor_value_info
from tokenizers import Tokenizer

import ndwire

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH, MAX_TOKENS = 384, 256
DOCUMENTS_AT_ONCE = 64
RESULTS = 3


def with_pooling(model: onnx.ModelProto) -> onnx.ModelProto:
    """Makes the model give one unit vector for each sentence: the mean of its tokens' vectors."""
    graph = model.graph
    graph.node.extend(
        [
            make_node("Cast", ["attention_mask"], ["weights"], to=onnx.TensorProto.FLOAT),
            make_node("Unsqueeze", ["weights"], ["row"], axes=[1]),
            make_node("MatMul", ["row", graph.output.pop().name], ["sums"]),
            make_node("Squeeze", ["sums"], ["total"], axes=[1]),
            make_node("LpNormalization", ["total"], ["embedding"], p=2),
        ]
    )
    shape: list[str | int] = ["batch_size", WIDTH]
    graph.output.append(make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, shape))
    return model


def publish(client: ndwire.Client, tokenizer: Tokenizer, documents: list[str]) -> None:
    model = with_pooling(onnx.load(hf_hub_download(MODEL, "onnx/model.onnx")))
    embed = client.functions.publish("embed", model.SerializeToString(), batched=True)

    vectors = []
    for start in range(0, len(documents), DOCUMENTS_AT_ONCE):
        encoded = tokenizer.encode_batch(documents[start : start + DOCUMENTS_AT_ONCE])
        ids = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        vectors.append(embed(ids, attention_mask=mask, token_type_ids=np.zeros_like(ids)))
    client.tensors.put("documents", np.concatenate(vectors))
    stored = client.tensors.get("documents")

    def nearest(embedding: Any) -> dict[str, Any]:
        scores, indices = ndwire.op("top_k", stored @ embedding, k=min(RESULTS, len(documents)))
        return {"scores": scores, "indices": indices}

    # It is written for one query. Queries that arrive together become one matrix product.
    client.functions.publish("nearest", nearest, (np.zeros(WIDTH, np.float32),), batched=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "documents",
        nargs="?",
        type=Path,
        default=Path(__file__).with_name("documents.txt"),
        help="a UTF-8 file with a document on each line (default: the one beside this script)",
    )
    parser.add_argument("--address", help="a running server (default: NDWIRE_ADDRESS, or local)")
    options = parser.parse_args()
    # It would otherwise log every retry of a download that fails.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        documents = list(filter(str.strip, options.documents.read_text("utf-8").splitlines()))
        if not documents:
            raise ValueError(f"{options.documents} has no documents")
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.enable_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        with ndwire.connect(options.address) as client:
            publish(client, tokenizer, documents)
        index = {"vocabulary": tokenizer.get_vocab(), "documents": documents}
        Path("search-index.json").write_text(json.dumps(index))
    except (OSError, ValueError, ndwire.Error) as cause:
        sys.exit(str(cause).partition("\n")[0])
    print(f"Published embed and nearest, over {len(documents)} documents.")


if __name__ == "__main__":
    main()
