"""Seeded models of many architectures, from transformers' configurations, with open sizes."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers as hf

from benchmarks import zoo
from benchmarks.pytorch import OneOutput

_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TEXT = {"vocab_size": 100, **_SMALL}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def _as_if_trained(model: torch.nn.Module) -> torch.nn.Module:
    """The exporter would merge the biases and the norms, which all begin alike."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += torch.rand_like(tensor) / 100
    return model


def _detr() -> torch.nn.Module:
    backbone = hf.ResNetConfig(out_features=["stage4"])
    return _as_if_trained(hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone)))


MODELS = {
    "detr": _detr,
    "reranker": lambda: hf.AutoModelForSequenceClassification.from_pretrained(zoo.RERANKER),
    "mobilenetv2": lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config()),
    "small-mobilenetv2": lambda: hf.MobileNetV2Model(hf.MobileNetV2Config(depth_multiplier=0.1)),
    "small-convnext": lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, **_STAGES)),
    "small-segformer": lambda: hf.SegformerForSemanticSegmentation(
        hf.SegformerConfig(
            num_encoder_blocks=2,
            sr_ratios=[2, 1],
            patch_sizes=[7, 3],
            strides=[4, 2],
            num_attention_heads=[1, 2],
            mlp_ratios=[2, 2],
            decoder_hidden_size=8,
            **_STAGES,
        )
    ),
    "small-swin": lambda: hf.SwinModel(
        hf.SwinConfig(embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4)
    ),
    "small-dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(patch_size=8, image_size=48, **_SMALL)),
    "small-wav2vec2": lambda: hf.Wav2Vec2Model(
        hf.Wav2Vec2Config(
            conv_dim=[8, 8, 8],
            conv_stride=[5, 2, 2],
            conv_kernel=[10, 3, 2],
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=2,
            **_SMALL,
        )
    ),
    "small-t5": lambda: hf.T5EncoderModel(
        hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    ),
    "small-llama": lambda: hf.LlamaModel(
        hf.LlamaConfig(num_key_value_heads=1, use_cache=False, **_TEXT)
    ),
    "small-roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**_TEXT)),
    "small-deberta": lambda: hf.DebertaV2Model(
        hf.DebertaV2Config(
            relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=16, **_TEXT
        )
    ),
}
_AXES = {"pixel_values": {2: "height", 3: "width"}, "input_values": {1: "samples"}}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    base = name.removesuffix("-dynamo")
    model, feed = MODELS[base]().eval(), zoo.inputs(base, batch=2, tokens=67)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):  # their own start makes every result vanish
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    tensors = tuple(map(torch.from_numpy, feed.values()))
    output = next(iter(model(**dict(zip(feed, tensors, strict=True)))))
    axes = {each: {0: "batch", **_AXES.get(each, {1: "sequence"})} for each in feed}
    if name != base:
        options = {
            "dynamo": True,
            "dynamic_shapes": (tuple(axes.values()),),
            "external_data": False,
        }
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    wrapped = OneOutput(model, list(feed), output).eval()
    torch.onnx.export(
        wrapped, tensors, str(path), input_names=list(feed), output_names=[output], **options
    )
