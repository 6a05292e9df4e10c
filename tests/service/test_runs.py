"""No run is lost or quietly changed under default settings. `hosts/test_mishaps.py` has the same on several hosts."""

import errno
import json
import os
import signal
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import whale
from whale.cli.commands import app
from whale.errors import DivergedError, StoppedError
from whale.executor import finiteness, saving
from whale.service.training import destinations, runs
from whale.service.training.request import RunRequest

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = X.sum(1, keepdims=True)


def model(*first, optimizer=None, loss="mse", outputs=1):
    built = keras.Sequential([keras.Input((3,)), *first, keras.layers.Dense(outputs, kernel_initializer="ones")])
    built.compile(optimizer or keras.optimizers.SGD(0.1), loss, auto_scale_loss=False)
    return built


def unlearning(*first):
    return model(*first, optimizer=keras.optimizers.SGD(0.0))


def data(x=X, y=Y, size=4):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)


def spoiled():
    return data(np.where(np.arange(32)[:, None] == 18, np.nan, X).astype("float32"))  # in step 5


def run(builder, dataset, strategy="dp=1", **options):
    return whale.run(builder, dataset, "local:2", strategy=strategy, **options)


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.iterdir())


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Other tests leave a global seed, which would count as the user's own."""
    tf.random.set_seed(None)
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "checkpoints"
    tf.random.set_seed(None)


def test_augmentation_is_new_in_each_epoch_and_after_a_resume(folder, caplog):
    def augmented():
        return data(X[:8], Y[:8]).map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))

    losses = [
        loss for epochs in (2, 4) for loss in run(unlearning, augmented, epochs=epochs, checkpoint_dir=folder).losses
    ]
    assert len(set(losses)) == 8 and "Note" not in caplog.text


class Noise(keras.Layer):
    def __init__(self, source):
        super().__init__()
        generator = tf.random.Generator.from_seed(1)
        self.draw = {"tf": tf.random.normal, "keras": keras.random.normal, "generator": generator.normal}[source]

    def call(self, x):
        return x + self.draw((3,))


@pytest.mark.parametrize(("source", "seed"), [("tf", None), ("tf", 1), ("keras", 1), ("generator", None)])
def test_a_models_noise_goes_on_after_a_resume(folder, source, seed):
    def losses(steps, **options):
        return run(lambda: unlearning(Noise(source)), data(X[:4], Y[:4]), steps=steps, seed=seed, **options).losses

    resumed = losses(3, checkpoint_dir=folder) + losses(6, checkpoint_dir=folder)
    assert len(set(resumed)) == 6
    if source != "tf":  # which has no state to store
        assert resumed == losses(6)


def test_a_seed_that_the_builder_sets_gives_the_same_noise_with_checkpoints(folder):
    def seeded():
        keras.utils.set_random_seed(1)
        return unlearning(Noise("tf"))

    assert run(seeded, data, checkpoint_dir=folder).losses == run(seeded, data).losses


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_what_was_good(folder):
    Path("out.keras").write_text("an earlier model")
    line = ["run", f"{__name__}:model", "--data", f"{__name__}:spoiled", "--strategy", "dp=1", "--json"]
    options = ["--save", "out.keras", "--checkpoint-dir", str(folder), "--checkpoint-every", "1"]
    result = CliRunner().invoke(app, [*line, *options], env={"WHALE_INTERRUPTED_STATUS": "143"})
    error = strict_json(result.stdout)["error"]
    assert (result.exit_code, error["step"]) == (1, 5) and "The loss is nan at step 5" in error["message"]
    assert steps_in(folder) == [3, 4] and Path("out.keras").read_text() == "an earlier model"
    assert run(model, data, checkpoint_dir=folder).resumed_at_step == 4


class Root(keras.Layer):
    """At an input of 0 its value is finite and its gradient is not. The loss stays finite afterwards, too."""

    def build(self, _):
        self.scale = self.add_weight((), "ones", name="scale")
        self.floor = self.add_weight((), keras.initializers.Constant(-np.inf), trainable=False)
        self.large = self.add_weight((4,), keras.initializers.Constant(3e38), trainable=False)  # its sum overflows

    def call(self, x):
        root = tf.sqrt(tf.abs(x) * tf.abs(self.scale))
        return tf.maximum(tf.where(tf.math.is_finite(root), root, 0.0), self.floor)


@pytest.mark.parametrize(("is_large", "step"), [(False, 3), (True, 4)])
def test_weights_that_are_not_finite_reach_no_checkpoint(folder, monkeypatch, is_large, step):
    if is_large:
        monkeypatch.setattr(finiteness, "_WEIGHTS_A_STEP", 1)
    x = np.where(np.arange(32)[:, None] == 9, 0, X).astype("float32")
    with pytest.raises(DivergedError, match=f"scale is not finite after step {step}.* checkpoint of step 2 in"):
        run(lambda: model(Root()), data(x), "dp=2", checkpoint_dir=folder, checkpoint_every=2)
    assert steps_in(folder) == [2]


def test_a_step_that_loss_scaling_skips_is_no_failure_unless_all_are():
    def scaled():
        return model(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))

    result = run(scaled, spoiled)
    assert [loss is None for loss in strict_json(json.dumps(result.to_dict()))["losses"]] == [n == 4 for n in range(8)]
    with pytest.raises(DivergedError, match="not been finite from step 1 to step 8"):
        run(scaled, data(X * np.nan))


def assert_resumes_unbroken(folder, step, builder=model, dataset=data):
    assert steps_in(folder) == [step]
    assert run(builder, dataset, checkpoint_dir=folder).losses == run(builder, dataset).losses[step:]


@pytest.fixture
def default_handlers():
    """A background job or nohup, which the tests may run under, ignores these."""
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGHUP)}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


def run_doing(action, folder, step=3):
    request = RunRequest(model=model, data=data, cluster="local:2", strategy="dp=1", checkpoint_dir=folder)
    return runs.execute(request, runs.Watcher(on_step=lambda report: report.number == step and action()))


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGHUP, StoppedError)])
def test_a_signal_leaves_a_checkpoint_of_the_last_step(folder, default_handlers, number, kind):
    with pytest.raises(kind):
        run_doing(lambda: signal.raise_signal(number), folder)
    assert signal.getsignal(number) is signal.default_int_handler
    assert_resumes_unbroken(folder, 4)


def test_a_hangup_under_nohup_stops_nothing(folder, default_handlers):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert len(run_doing(lambda: signal.raise_signal(signal.SIGHUP), folder).losses) == 8


def test_data_that_cannot_be_read_leaves_a_checkpoint_of_the_last_step(folder):
    with pytest.raises(whale.InputError, match="Reading the dataset failed"):
        run(model, spoiled().map(lambda x, y: (tf.debugging.check_numerics(x, "x"), y)), checkpoint_dir=folder)
    assert_resumes_unbroken(folder, 4)


def test_a_label_that_the_loss_refuses_leaves_a_checkpoint_of_the_last_step(folder):
    def classifier():
        return model(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), outputs=2)

    labels = np.arange(32) % 2
    with pytest.raises(whale.WhaleError, match="Check the data's values"):
        run(classifier, data(y=np.where(np.arange(32) == 18, 7, labels)), checkpoint_dir=folder)
    assert_resumes_unbroken(folder, 4, classifier, data(y=labels))


def test_a_second_run_on_one_folder_is_refused(folder):
    refusals = []

    def second():
        try:
            run(model, data, checkpoint_dir=folder)
        except whale.InputError as error:
            refusals.append(str(error))

    def start_another():
        (thread := threading.Thread(target=second)).start()
        thread.join()

    assert len(run_doing(start_another, folder).losses) == 8 and steps_in(folder) == [8]
    assert len(refusals) == 1 and f"Another run (process {os.getpid()} on" in refusals[0]


@pytest.mark.parametrize("rate", [0.01, keras.optimizers.schedules.PiecewiseConstantDecay([1], [5.0, 0.01])])
def test_a_resume_uses_the_codes_learning_rate(folder, rate):
    run(lambda: model(optimizer=keras.optimizers.Adam(0.5)), data, steps=3, checkpoint_dir=folder)
    result = run(lambda: model(optimizer=keras.optimizers.Adam(rate)), data, steps=6, checkpoint_dir=folder)
    stock = model(optimizer=keras.optimizers.Adam(0.5))
    for number, batch in enumerate(data().take(6)):
        stock.optimizer.learning_rate = 0.5 if number < 3 else 0.01
        stock.train_on_batch(*batch)
    np.testing.assert_allclose(result.model.get_weights()[0], stock.get_weights()[0], rtol=1e-4)


def test_a_resume_with_a_larger_batch_trains_the_samples_that_are_left(folder):
    targets = np.zeros_like(Y)
    run(unlearning, data(y=targets), steps=11, checkpoint_dir=folder)
    losses = run(unlearning, data(y=targets, size=16), "dp=2", epochs=3, checkpoint_dir=folder).losses
    expected = [np.mean(Y[start:stop] ** 2) for start, stop in [(12, 16), (16, 32), (0, 16), (16, 32)]]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_a_save_that_cannot_succeed_is_refused_before_training(folder, monkeypatch):
    Path("folder.keras").mkdir()
    for name in ("absent/out.keras", "folder.keras", f"{'long' * 80}.keras"):
        with pytest.raises(whale.InputError, match="Cannot save to"):
            run(model, data, save=name, checkpoint_dir=folder)
    usage = destinations.shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(destinations.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(whale.InputError, match="the disk has 10 B free"):
        run(model, data, save="out.keras", checkpoint_dir=folder)
    assert steps_in(folder) == []


def test_a_save_that_fails_at_the_end_puts_the_weights_elsewhere(tmp_path, monkeypatch):
    write = saving.write

    def on_a_full_disk(built, path):
        write(built, path)
        if path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(saving, "write", on_a_full_disk)
    Path("out.keras").write_text("an earlier model")
    with pytest.raises(whale.WhaleError, match="No space left") as raised:
        run(model, data, save="out.keras")
    assert (
        raised.value.path in str(raised.value)
        and int(keras.saving.load_model(raised.value.path).optimizer.iterations) == 8
    )
    assert os.listdir() == ["out.keras"] and Path("out.keras").read_text() == "an earlier model"


def test_weights_saved_in_place_of_a_model_overwrite_no_file():
    class WithoutConfig(keras.layers.Identity):
        def get_config(self):
            raise AttributeError("no config")

    Path("out.weights.h5").write_text("other weights")
    with pytest.raises(
        whale.WhaleError, match=r"cannot save the model's config \(no config\).* in .*/out-2.weights.h5"
    ):
        run(lambda: model(WithoutConfig()), data(y=Y * 0), save="out.keras")
    loaded = model(WithoutConfig())
    loaded.load_weights("out-2.weights.h5")
    assert np.abs(loaded.get_weights()[0]).max() < 0.9 and Path("out.weights.h5").read_text() == "other weights"
    assert sorted(os.listdir()) == ["out-2.weights.h5", "out.weights.h5"]
