"""Small networks of ordinary architectures, with random weights, and their export to ONNX."""

import io
import warnings
from typing import NamedTuple

import torch
import transformers
from torch import nn


class Network(NamedTuple):
    make: object
    inputs: object
    """Makes the inputs for a batch size and a length."""
    dynamic_axes: tuple = (0,)


class _First(nn.Module):
    """Calls a model of `transformers` by keywords, and keeps its first output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _from_config(model, names, **config):
    def make():
        kind = getattr(transformers, model)
        return _First(kind(kind.config_class(**config)), names)

    return make


def _tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return torch.randint(3, 50, (batch, length)), mask


def _floats(*shape):
    return lambda batch, length: (torch.randn(batch, *[size or length for size in shape]),)


_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = {**_LAYERS, "intermediate_size": 48, "vocab_size": 50}


def _text(model, **config):
    return Network(_from_config(model, ("input_ids", "attention_mask"), **config), _tokens, (0, 1))


def _vision(model, **config):
    return Network(_from_config(model, ("pixel_values",), **config), _floats(3, 32, 32))


class _UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(channels, out):
            convolution = nn.Conv2d(channels, out, 3, padding=1, padding_mode="reflect")
            return nn.Sequential(convolution, nn.GroupNorm(2, out), nn.SiLU())

        self.first, self.second, self.third = block(3, 4), block(4, 8), block(8, 8)
        self.up, self.merge = nn.ConvTranspose2d(8, 4, 2, stride=2), block(12, 4)
        self.last = nn.Sequential(nn.Conv2d(8, 2, 1), nn.InstanceNorm2d(2), nn.PReLU())

    def forward(self, x):
        top = self.first(x)
        middle = self.second(nn.functional.max_pool2d(top, 2))
        bottom = self.third(nn.functional.avg_pool2d(middle, 2))
        middle = self.merge(torch.cat([middle, self.up(bottom)], 1))
        middle = nn.functional.interpolate(middle, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([top, middle], 1))


class _Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(6, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.layers(x)[0]).log_softmax(-1)


def _encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


_SEQ2SEQ = ("input_ids", "attention_mask", "decoder_input_ids")

NETWORKS = {
    "bert": _text("BertModel", **_BERT),
    "roberta": _text("RobertaModel", **_BERT),
    "mpnet": _text("MPNetModel", **_BERT),
    "deberta": _text(
        "DebertaV2Model", **_BERT, relative_attention=True, pos_att_type=["c2p", "p2c"]
    ),
    "gpt2": _text("GPT2LMHeadModel", **_LAYERS, vocab_size=50, use_cache=False),
    "llama": _text("LlamaForCausalLM", **_BERT, num_key_value_heads=2, use_cache=False),
    "clip_text": _text("CLIPTextModel", **_BERT),
    "t5": Network(
        _from_config(
            *("T5ForConditionalGeneration", _SEQ2SEQ),
            vocab_size=50,
            d_model=32,
            d_kv=8,
            d_ff=48,
            num_layers=1,
            num_heads=4,
            use_cache=False,
        ),
        lambda batch, length: (*_tokens(batch, length), _tokens(batch, length)[0]),
        (0, 1),
    ),
    "whisper": Network(
        lambda: _First(
            transformers.WhisperModel(
                transformers.WhisperConfig(
                    d_model=24,
                    encoder_layers=1,
                    decoder_layers=1,
                    num_mel_bins=8,
                    encoder_ffn_dim=32,
                    decoder_ffn_dim=32,
                    max_source_positions=10,
                )
            ).encoder,
            ("input_features",),
        ),
        _floats(8, 20),
    ),
    "vit": _vision("ViTModel", **_LAYERS, intermediate_size=48, image_size=32, patch_size=8),
    "swin": _vision(
        "SwinModel", image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    ),
    "convnext": _vision("ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "mobilenet": _vision("MobileNetV2Model", depth_multiplier=0.25, initializer_range=0.3),
    "unet": Network(_UNet, _floats(3, 16, 16)),
    "lstm": Network(lambda: _Recurrent(nn.LSTM), _floats(7, 6)),
    "gru": Network(lambda: _Recurrent(nn.GRU), _floats(7, 6)),
    "encoder": Network(_encoder, _floats(7, 16)),
}

SIZES = 3, 9
"""The batch size and the length to call a model with, which differ from its example's."""


def export(name, dynamo):
    """Returns a network and its ONNX model, from PyTorch's present exporter or its older one."""
    network = NETWORKS[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The dynamo exporter fails on attention whose bias needs a gradient.
        module, example = network.make().eval().requires_grad_(not dynamo), network.inputs(2, 7)
        if dynamo:
            shapes = torch.export.ShapesCollection()
            for x in example:
                shapes[x] = dict.fromkeys(network.dynamic_axes, torch.export.Dim.DYNAMIC)
            dynamic = shapes.dynamic_shapes(module, example)
            program = torch.onnx.export(module, example, dynamic_shapes=dynamic, verbose=False)
            return module, program.model_proto.SerializeToString()
        names, file = [f"x{i}" for i in range(len(example))], io.BytesIO()
        axes = {x: {axis: f"size{axis}" for axis in network.dynamic_axes} for x in names}
        torch.onnx.export(module, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
        return module, file.getvalue()
