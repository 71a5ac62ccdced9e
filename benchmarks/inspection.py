"""What `inspect_run` costs beside an eager call, and what `ExplainNaN` adds to training.

torchinfo sees only torch's own modules, and reads no values. So it is timed on the same
architectures written in torch, beside their own eager calls.
"""

import importlib.util

import keras
import numpy as np
from keras import layers, ops

import kerasutils as ku
from benchmarks.timing import BACKEND, Row, race, wait

WIDTH, HEADS, BLOCKS = 128, 4, 4


def transformer():
    x = inputs = keras.Input((None, WIDTH))
    for _ in range(BLOCKS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x))
        hidden = layers.Dense(4 * WIDTH, "relu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(hidden))
    return keras.Model(inputs, x)


def torch_twins():
    from torch import nn

    def convolution(given, made, size, stride=1):
        return nn.Conv2d(given, made, size, stride, size // 2), nn.BatchNorm2d(made)

    class Bottleneck(nn.Module):
        def __init__(self, given, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                *(*convolution(given, width, 1, stride), nn.ReLU()),
                *(*convolution(width, width, 3), nn.ReLU()),
                *convolution(width, 4 * width, 1),
            )
            is_same = given == 4 * width
            self.skip = nn.Sequential(*() if is_same else convolution(given, 4 * width, 1, stride))

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu()

    stages, given = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for number in range(count):
            stages.append(Bottleneck(given, width, 1 if number or width == 64 else 2))
            given = 4 * width
    resnet = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))
    blocks = (
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True)
        for _ in range(BLOCKS)
    )
    return resnet.eval(), nn.Sequential(*blocks).eval()


def inspected(name, model, x):
    times = race(lambda: ku.inspect_run(model, x), lambda: wait(model(x)), rounds=7)
    return Row(f"inspect_run, {name}", "an eager call", *times, 3)


def summarized(name, module, x):
    import torchinfo

    times = race(
        lambda: torchinfo.summary(module, input_data=x, verbose=0), lambda: module(x), rounds=7
    )
    return Row(f"torchinfo, {name} in torch", "its eager call", *times)


def training_with_callback(tokens):
    model, x = transformer(), np.tile(ops.convert_to_numpy(tokens), (4, 1, 1))
    model.compile("sgd", "mse")

    def fit(*callbacks):
        return lambda: model.fit(x, x, len(tokens), verbose=0, callbacks=list(callbacks))

    times = race(fit(ku.callbacks.ExplainNaN()), fit(keras.callbacks.TerminateOnNaN()), rounds=3)
    return Row("fit with ExplainNaN, a small transformer", "TerminateOnNaN", *times)


def measure():
    random = np.random.default_rng(0)
    image = ops.convert_to_tensor(random.normal(size=(1, 224, 224, 3)), "float32")
    tokens = ops.convert_to_tensor(random.normal(size=(8, 64, WIDTH)), "float32")
    yield inspected("ResNet50", keras.applications.ResNet50(weights=None), image)
    yield inspected("a small transformer", transformer(), tokens)
    if BACKEND == "torch" and importlib.util.find_spec("torchinfo"):
        resnet, encoder = torch_twins()
        yield summarized("ResNet50", resnet, image.permute(0, 3, 1, 2))
        yield summarized("a small transformer", encoder, tokens)
    yield training_with_callback(tokens)
