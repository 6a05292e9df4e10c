"""Each kind of data gives the batches that stock `fit` trains on, also after a resume. Whale trains no model here."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from whale.errors import InputError
from whale.executor.stream import Stream
from whale.ir import records
from whale.ir.checkpoint import Manifest, Seed
from whale.profiler.batches import Batches, Prepared
from whale.profiler.keras_data import Batching
from whale.service.training import seeds

X = np.arange(10, dtype="float64")[:, None]
EPOCHS = 4


class Shuffled(keras.utils.PyDataset):
    """The usual kind: it shuffles in place, and augments, with NumPy's global generator."""

    def __init__(self, noise=0.1, **options):
        super().__init__(**options)
        self.order, self.noise = np.arange(10), noise

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = X[self.order[4 * index : 4 * index + 4]]
        return (rows + self.noise * np.random.rand() if self.noise else rows), rows

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def generated():
    order = np.random.permutation(X)
    for start in (0, 4, 8):
        yield order[start : start + 4], order[start : start + 4], None


def examples():
    return tf.data.Dataset.from_tensor_slices((X, X))


KINDS = {
    "shuffled": lambda: examples().shuffle(10).batch(4),
    "arrays": lambda: (X, X),
    "PyDataset": Shuffled,
    "shuffled twice": lambda: examples().shuffle(10).batch(2).shuffle(3).prefetch(1),
    "of unknown length": lambda: examples().shuffle(10).filter(lambda *_: True).batch(4),
    "repeat before batch": lambda: examples().shuffle(10).repeat(2).batch(4),
    "repeat after batch": lambda: examples().shuffle(10).batch(4).repeat(2),
}


@pytest.fixture(autouse=True)
def no_seed_left():
    yield
    tf.random.set_seed(None)


def opened(data, stored=None, is_drawn=False, shuffles=True):
    seeds.apply(Seed(5, is_drawn))
    stream = Stream(None, EPOCHS, stored)
    Batches(Prepared(data, stream.wind, Batching(None, shuffles, 4)))
    stream.seek()
    return stream


def values(stream):
    return [served.batch[0].numpy().ravel().tolist() for served in stream]


def seen_by_fit(data):
    seen = []

    class Recorder(keras.Model):
        def train_step(self, batch):
            seen.append(batch[0].numpy().ravel().tolist())
            return {"loss": tf.zeros(())}

    keras.utils.set_random_seed(5)
    model, given = Recorder(), data()
    model.compile("sgd", run_eagerly=True)
    arguments, size = (given, 4) if isinstance(given, tuple) else ([given], None)
    model.fit(*arguments, batch_size=size, epochs=EPOCHS, verbose=0)
    return seen


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("name", KINDS)
def test_the_batches_are_those_of_fit(name):
    assert values(opened(KINDS[name])) == seen_by_fit(KINDS[name])


@pytest.mark.parametrize("data", [KINDS["arrays"], Shuffled, lambda: Shuffled(0, workers=2), generated])
@pytest.mark.parametrize("step", [1, 8])
def test_a_resume_gives_the_unbroken_batches(data, step):
    unbroken = values(opened(data, is_drawn=True))
    assert len(unbroken) == 3 * EPOCHS and unbroken[:3] != unbroken[3:6]
    stream = opened(data, is_drawn=True)
    for number, served in enumerate(stream, 1):
        if number == step:
            manifest = Manifest(1, step, 5, 0, "SGD", (), position=stream.position_after(served))
    resumed = opened(data, records.from_json(Manifest, records.to_json(manifest), "It"), is_drawn=True)
    assert values(resumed) == unbroken[step:] and not resumed.is_other_data


def test_arrays_keep_their_order_on_request_and_take_the_forms_that_users_write():
    assert values(opened((X, X), shuffles=False))[:3] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    texts = [f"word {number}" for number in range(10)]
    for x in ({"a": X, "b": X}, [X, X], texts, np.array(texts), np.array(texts, object)):
        first, labels = Batches((x, list(range(10))), 4).first
        assert {len(tensor) for tensor in keras.tree.flatten([first, labels])} == {4}


def test_a_generator_that_cannot_be_read_again_is_an_error():
    with pytest.raises(InputError, match="empty in epoch 2"):
        values(opened(generated()))
