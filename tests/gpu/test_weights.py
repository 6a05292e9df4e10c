"""On the stand-in: where whole weights are kept, and the settings under which `verify` compares."""

import gc

import pytest

from tests.gpu import stand_in

pytestmark = pytest.mark.slow
WIDTH, DEPTH, GPUS = 1024, 8, 4
WEIGHT_BYTES = 4 * WIDTH * WIDTH
SHARD_BYTES = 2 * DEPTH * WEIGHT_BYTES // GPUS  # of weights and of momentum


def deep(dropout=False, width=WIDTH, jit_compile=False):
    """XLA is off by default, since its compiler borrows memory on whichever GPU comes first."""
    import keras

    dense = [keras.layers.Dense(width, use_bias=False) for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((width,)), *dense, *([keras.layers.Dropout(0.5)] if dropout else [])])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", jit_compile=jit_compile)
    return model


def measure_memory(folder):
    """For each way in or out, each GPU's bytes afterwards, and the most by which any rose above that meanwhile."""
    import keras
    import numpy as np
    import tensorflow as tf

    import whale

    x, found, names = np.ones((4, WIDTH), "float32"), {}, [f"GPU:{number}" for number in range(GPUS)]

    def note(what):
        gc.collect()
        memory = [tf.config.experimental.get_memory_info(name) for name in names]
        found[what] = [one["current"] for one in memory], [one["peak"] for one in memory]
        for name in names:
            tf.config.experimental.reset_memory_stats(name)

    def placed(model):
        parallel = whale.parallelize(model, "local", strategy=f"tp={GPUS}")
        parallel.train_on_batch(x, x)
        return parallel

    instance = deep()
    sibling = keras.Model(instance.inputs[0], instance.outputs[0])
    sibling.predict(x, verbose=0)  # its function holds on to the variables
    parallel = placed(instance)
    note("instance")
    parallel.train_on_batch(x, x)
    note("step")
    parallel.set_weights([np.ones(weight.shape, "float32") for weight in parallel.weights])
    note("set_weights")
    parallel.save(f"{folder}/model.keras")
    parallel.save_weights(f"{folder}/model.weights.h5")
    parallel.load_weights(f"{folder}/model.weights.h5")
    parallel.get_weights()
    note("saving")
    sibling.predict(x, verbose=0)  # under XLA, on one GPU
    parallel.train_on_batch(x, x)
    note("after a plain predict")
    del instance, sibling, parallel
    keras.utils.clear_session()
    note("nothing")

    def copied():
        model = deep()
        model.set_weights(deep().get_weights())
        return model

    for what, source in (("file", f"{folder}/model.keras"), ("builder", copied)):
        parallel = placed(source)
        note(what)
        del parallel
        note("nothing")
    data = tf.data.Dataset.from_tensor_slices((x, x)).batch(4)
    whale.run(copied, data, "local", strategy=f"tp={GPUS}", steps=1, save=f"{folder}/run.keras")
    note("run")
    return found


def test_no_gpu_holds_more_than_its_shards(tmp_path):
    (found,) = stand_in.call(measure_memory, str(tmp_path), gpus=GPUS)
    slack = WEIGHT_BYTES // 2
    for what in ("instance", "step", "set_weights", "saving", "after a plain predict", "file", "builder"):
        assert all(abs(held - SHARD_BYTES) < slack for held in found[what][0]), (what, found)
    for what in ("set_weights", "saving"):
        assert max(found[what][1]) < SHARD_BYTES + slack, (what, found)
    for what in ("file", "builder", "run"):
        assert max(found[what][1]) < max(found["step"][1]) + slack, (what, found)


def settings_of_verify():
    """The stand-in has no values, so this notes what both sides run under."""
    import keras
    import numpy as np
    import tensorflow as tf

    import whale
    from whale.executor.trainer import Trainer

    uses_tf32, seen = tf.config.experimental.tensor_float_32_execution_enabled, set()
    train, make_train_function = Trainer.train, keras.Model.make_train_function
    Trainer.train = lambda *args: seen.add(("planned", uses_tf32())) or train(*args)

    def stock(model, *args, **kwargs):
        seen.add(("stock", uses_tf32(), model.jit_compile))
        return make_train_function(model, *args, **kwargs)

    keras.Model.make_train_function = stock
    data = tf.data.Dataset.from_tensor_slices((np.ones((4, 8), "float32"),) * 2).batch(4)
    model = deep(True, 8, "auto")
    sources = (model, lambda: deep(True, 8, "auto"))
    runtimes = [whale.verify(source, data, "local", strategy="dp=2", steps=1).plan.runtime for source in sources]
    return sorted(seen), runtimes, uses_tf32(), model.jit_compile


def test_verify_compares_without_tf32_and_with_tensorflows_own_random_numbers():
    ((seen, runtimes, tf32_afterwards, jit_afterwards),) = stand_in.call(settings_of_verify)
    assert seen == [["planned", False], ["stock", False, False]] and runtimes == ["xla", "xla"]
    assert tf32_afterwards and jit_afterwards
