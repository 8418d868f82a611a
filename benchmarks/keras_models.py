"""Seeded Keras models through tf2onnx: `python -m benchmarks.keras_models NAME FILE`.

TensorFlow has an environment of its own.
"""

from __future__ import annotations

import sys

import keras
import tensorflow as tf
import tf2onnx
from keras import layers


def classifier(is_masked: bool) -> keras.Model:
    """With a mask, tf2onnx spells each LSTM as a Loop."""
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(20000, 128, mask_zero=is_masked),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(1, activation="sigmoid"),
        ]
    )


MODELS = {
    "keras-mobilenetv2": lambda: keras.applications.MobileNetV2(weights=None),
    "keras-lstm": lambda: classifier(False),
    "keras-lstm-masked": lambda: classifier(True),
}

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model = MODELS[sys.argv[1]]()
    signature = [tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype, name="x")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    tf2onnx.convert.from_function(function, signature, opset=17, output_path=sys.argv[2])
