"""Fine-tune the pretrained GPT-2 under a hybrid plan, and compare its loss curve with stock Keras's.

It downloads the weights from Hugging Face (550 MB), and needs about 10 GB of memory.
"""

import codecs
import contextlib
import io
import sys

import whale

whale.use_cpu_devices(8)

import keras  # noqa: E402
import keras_hub  # noqa: E402
import numpy as np  # noqa: E402

PRESET, LENGTH, BATCH, STEPS = "hf://openai-community/gpt2", 16, 4, 5


def build() -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(PRESET), preprocessor=None)
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def text_batches() -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
    """The Zen of Python, which comes with the interpreter."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    tokens = np.array(keras_hub.tokenizers.GPT2Tokenizer.from_preset(PRESET)(codecs.decode(this.s, "rot13")))
    rows = np.resize(tokens, (STEPS, BATCH, LENGTH + 1))
    return [({"token_ids": r[:, :-1], "padding_mask": np.ones((BATCH, LENGTH), "int32")}, r[:, 1:]) for r in rows]


def losses(model: keras.Model) -> list[float]:
    return [model.train_on_batch(x, y, return_dict=True)["loss"] for x, y in text_batches()]


if __name__ == "__main__":
    ours = losses(whale.parallelize(build, cluster="local:4", strategy="tp=2,pp=2,micro_batch_size=2"))
    stock = losses(build())
    for step, pair in enumerate(zip(ours, stock, strict=True), 1):
        print("step {}: {:.5f} under the plan, {:.5f} in stock Keras".format(step, *pair))
    sys.exit(0 if np.allclose(ours, stock, rtol=1e-4, atol=1e-5) else "The loss curves differ.")
