"""A resumed run's batches, against those of an unbroken one. No model is trained here."""

import itertools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from whale.errors import InputError
from whale.executor.feeding import order_checksum
from whale.executor.stream import Stream
from whale.ir import records
from whale.ir.checkpoint import Manifest, Seed
from whale.profiler.batches import Batches, Prepared
from whale.service.training import seeds

Dataset = tf.data.Dataset
SIZE = 22
readings = []  # a list for each dataset that was opened, of the examples that it has read


def counted(size=SIZE):
    reads = readings[-1]

    def note(value):
        reads.append(value)
        return value

    return Dataset.range(size).map(lambda value: tf.ensure_shape(tf.numpy_function(note, [value], tf.int64), ()))


def generated(order):
    reads = readings[-1]

    def examples():
        for value in order():
            reads.append(value)
            yield value

    return Dataset.from_generator(examples, output_signature=tf.TensorSpec((), tf.int64))


def with_layer(dataset):
    noise = keras.layers.GaussianNoise(0.1)
    return dataset.map(lambda x: tf.cast(x, tf.float32) + noise(tf.zeros_like(x, tf.float32), training=True))


PIPELINES = {
    "shuffled": lambda b: counted().shuffle(SIZE).batch(b),
    "shuffled twice": lambda b: counted().shuffle(9).filter(lambda x: x >= 0).shuffle(5).batch(b),
    "cached": lambda b: counted().shuffle(SIZE).cache().shuffle(SIZE).batch(b),
    "concatenated": lambda b: counted(12).shuffle(12).concatenate(counted(10).shuffle(10)).batch(b),
    "NumPy's shuffle": lambda b: generated(lambda: np.random.permutation(SIZE)).batch(b),
    "Python's shuffle": lambda b: generated(lambda: random.sample(range(SIZE), SIZE)).batch(b),
    "an eager shuffle": lambda b: generated(lambda: tf.random.shuffle(np.arange(SIZE)).numpy()).batch(b),
    "a Keras layer's noise": lambda b: with_layer(counted()).batch(b),
    "repeat before batch": lambda b: counted().shuffle(SIZE).repeat().batch(b),
    "repeat after batch": lambda b: counted().shuffle(SIZE).batch(b).repeat(),
    "repeat of whole batches": lambda b: counted().shuffle(SIZE).batch(b, drop_remainder=True).repeat(),
    "repeat of unknown length": lambda b: generated(lambda: range(SIZE)).shuffle(SIZE).repeat().batch(b),
    "counted repeat before batch": lambda b: counted().shuffle(SIZE).repeat(7).batch(b),
    "counted repeat after batch": lambda b: counted().shuffle(SIZE).batch(b).repeat(7),
}


@pytest.fixture(autouse=True)
def no_seed_left():
    yield
    tf.random.set_seed(None)


def opened(data, steps=None, epochs=None, stored=None):
    unhurried = tf.data.Options()
    unhurried.experimental_optimization.inject_prefetch = unhurried.autotune.enabled = False
    seeds.apply(Seed(5, is_drawn=True))
    readings.append([])
    stream = Stream(steps, epochs, stored)
    Batches(Prepared(lambda: data().with_options(unhurried), stream.wind))
    stream.seek()
    return stream


def checkpoint_after(data, step, has_position=True):
    stream = opened(data, step)
    *_, last = stream
    position = stream.position_after(last) if has_position else None
    manifest = Manifest(1, step, 5, order_checksum(last.batch), "SGD", (), position=position)
    return records.from_json(Manifest, records.to_json(manifest), "The checkpoint")


def values(stream):
    return [served.batch.numpy().tolist() for served in stream]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_late_resume_gives_the_unbroken_batches_and_reads_one_epoch_again(name):
    def data():
        return PIPELINES[name](4)

    length = {"epochs": 1} if name.startswith("counted") else {"steps": 34}
    unbroken = values(opened(data, **length))
    for step in random.Random(name).sample(range(18, 31), 2):
        stream = opened(data, **length, stored=checkpoint_after(data, step))
        passes = 3 if "unknown length" in name else 2 if "repeat" in name else 1  # a shuffle fills its buffer ahead
        assert len(readings[-1]) <= passes * SIZE + SIZE * ("before batch" in name)
        assert values(stream) == unbroken[step:] and not stream.is_other_data


@pytest.mark.parametrize("name", ["shuffled", "shuffled twice", "repeat before batch", "counted repeat before batch"])
@pytest.mark.parametrize("size", [3, 16])
def test_another_batch_size_goes_on_from_the_same_sample(name, size):
    unbroken = values(opened(lambda: PIPELINES[name](4), 34))
    stored = checkpoint_after(lambda: PIPELINES[name](4), 14)
    stream = opened(lambda: PIPELINES[name](size), 18, stored=stored)
    found = [*itertools.chain(*values(stream))]
    assert len(found) > 2 * size and found == [*itertools.chain(*unbroken[14:])][: len(found)]
    assert not stream.is_other_data


@pytest.mark.parametrize("name", ["shuffled", "shuffled twice"])
def test_a_checkpoint_that_knows_only_its_step_resumes_too(name):
    def data():
        return PIPELINES[name](4)

    stream = opened(data, epochs=4, stored=checkpoint_after(data, 14, has_position=False))
    assert values(stream) == values(opened(data, steps=24))[14:] and not stream.is_other_data


def numbers(size, batch, start=0):
    return lambda: Dataset.range(start, start + size).batch(batch)


def test_data_of_another_length_goes_on_from_the_same_number_of_samples():
    stored = checkpoint_after(numbers(22, 4), 8)  # 30 samples
    for size, left in [(9, [3, *range(4, 9)]), (41, [*range(30, 41), *range(41), *range(41), *range(41)])]:
        stream = opened(numbers(size, 4), epochs=4, stored=stored)
        assert [*itertools.chain(*values(stream))] == left and stream.is_other_data


def test_a_resume_that_cannot_go_on_from_the_same_sample_or_would_train_nothing_is_refused():
    def two_batches():
        return numbers(80, 4)().take(2)

    inside, after_two, old = (checkpoint_after(numbers(24, 4), *at) for at in ([5], [12], [6, False]))
    assert values(opened(numbers(24, 4), epochs=2, stored=after_two)) == []
    assert values(opened(numbers(24, 4), epochs=1, stored=after_two)) == []
    assert opened(numbers(24, 8), epochs=4, stored=after_two).last_step == 12 + 6
    for data, length, stored, words in [
        (two_batches, {"epochs": 3}, inside, "20 samples into its epoch, but an epoch of this data has only 8"),
        (two_batches, {"epochs": 3}, after_two, "epochs of 6 batches of 4, not 2 of 4"),
        (numbers(8, 4), {"epochs": 3}, after_two, "leave none to train, but they were of other data"),
        (numbers(24, 8), {"epochs": 2}, after_two, "leave none to train, but they were of another batch size"),
        (numbers(24, 2), {"steps": 12}, after_two, "leave none to train, but they were of another batch size"),
        (numbers(24, 4, 1), {"epochs": 2}, after_two, "leave none to train, but they were of other data"),
        (numbers(24, 12), {"epochs": 3}, old, "leave none to train, but they were of other data"),
    ]:
        with pytest.raises(InputError, match=words):
            values(opened(data, **length, stored=stored))


def test_a_drawn_seed_fixes_the_order_and_leaves_augmentation_new_in_each_epoch_and_run():
    def data():
        return Dataset.range(8).shuffle(8).map(lambda x: (tf.random.uniform(()), x)).batch(4)

    first, second = ([served.batch for served in opened(data, epochs=2)] for _ in range(2))
    assert np.array_equal([batch[1] for batch in first], [batch[1] for batch in second])
    assert len({tuple(batch[0].numpy()) for batch in first + second}) == 8
    assert not opened(data, 4, stored=checkpoint_after(data, 3)).is_other_data
    tf.random.set_seed(5)  # the user's own, which acts as in TensorFlow
    seeded = data()
    assert np.array_equal(next(iter(seeded))[0], next(iter(seeded))[0])
