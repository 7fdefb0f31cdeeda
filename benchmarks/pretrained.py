"""Pretrained models as PyTorch modules, and as ONNX files that are exported once and kept."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from peers.onnx_servicer import MODELS

# Its reports would fall between the rows of the table.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Embedder(torch.nn.Module):
    """all-MiniLM-L6-v2 as it is meant to be used: the mean over tokens, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        self.model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), dim=-1)


class Classifier(torch.nn.Module):
    """ResNet-50, from images to logits."""

    def __init__(self) -> None:
        super().__init__()
        name = "microsoft/resnet-50"
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values).logits


def _exported(name: str, module: Any, example: tuple[Any, ...], dynamic_axes: int) -> Path:
    if not (path := MODELS / name).exists():
        MODELS.mkdir(exist_ok=True)
        sizes = [dict.fromkeys(range(dynamic_axes), torch.export.Dim.DYNAMIC) for _ in example]
        program = torch.onnx.export(module, example, dynamic_shapes=sizes, verbose=False)
        program.save(partial := path.with_suffix(".partial.onnx"), external_data=False)
        partial.rename(path)
    return path


def minilm() -> tuple[Any, Path]:
    module = Embedder().eval()
    example = torch.full((2, 16), 1000), torch.ones(2, 16, dtype=torch.int64)
    return module, _exported("minilm.onnx", module, example, 2)


def resnet() -> tuple[Any, Path]:
    module = Classifier().eval()
    return module, _exported("resnet50.onnx", module, (torch.zeros(2, 3, 224, 224),), 1)


def infer(module: Any, *arrays: Any, channels_last: bool = False) -> Any:
    """Calls a module on NumPy arrays. `channels_last` is for one that has that layout too."""
    with torch.inference_mode():
        tensors = [torch.from_numpy(array) for array in arrays]
        if channels_last:
            tensors = [x.contiguous(memory_format=torch.channels_last) for x in tensors]
        return module(*tensors).numpy()


def with_channels_last(module: Any) -> Any:
    return copy.deepcopy(module).to(memory_format=torch.channels_last)
