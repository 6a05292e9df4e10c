"""`whale run` with validation, callbacks and logs, against stock Keras's `fit`, unbroken and resumed."""

import contextlib
import csv
import errno
import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter
from typer.testing import CliRunner

import whale
from tests import fit_script as script
from tests.fit_script import EPOCHS, SEED, assert_as_in_keras, in_stock_keras
from whale.cli.commands import app
from whale.errors import StoppedError, UserCodeError
from whale.executor.run_logs import RunLogs
from whale.service.progress import reporting_to
from whale.service.training import runs
from whale.service.training.request import RunRequest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    tf.random.set_seed(None)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("stock")):
        trained = in_stock_keras()
    history = trained.history.history
    assert (
        np.argmin(history["val_loss"]) + 6 == len(history["loss"]) < EPOCHS and len(set(history["learning_rate"])) > 1
    )
    return trained, folder


def run(watcher=None, **options):
    given = {"model": script.model, "data": script.data, "cluster": "local:2", "strategy": "dp=1", "seed": SEED}
    given |= {"validation_data": script.validation, "callbacks": script.callbacks, "checkpoint_dir": "checkpoints"}
    length = {} if "steps" in options else {"epochs": EPOCHS}
    return runs.execute(RunRequest(**given | length | options), watcher or runs.Watcher(), keeps_model=True)


def table(path):
    with open(path, newline="") as file:
        return [{name: float(value) for name, value in row.items() if value != "NA"} for row in csv.DictReader(file)]


def scalars(folder):
    events = [event for path in Path(folder).iterdir() for event in tf.compat.v1.train.summary_iterator(str(path))]
    return {(v.tag, event.step): float(tf.make_ndarray(v.tensor)) for event in events for v in event.summary.value}


def keeping(*steps):
    """Copies the checkpoints of these steps, as a kill would have left them."""
    return runs.Watcher(
        on_step=lambda report: report.number in steps and shutil.copytree("checkpoints", f"at-{report.number}")
    )


def test_a_resumed_run_ends_as_stock_keras_does_with_the_same_files(stock):
    trained, folder = stock
    epochs = len(trained.history.epoch)
    step = 3 * (epochs - 2) + 1  # after the best epoch and a lowered rate, in the middle of an epoch
    with reporting_to((said := []).append):
        first = run(keeping(step), checkpoint_every=step, log_dir="logs", strategy="dp=2")
    assert_as_in_keras(trained, first.model, first.history)
    assert first.stopped_early and "Resuming" not in said

    resumed = run(checkpoint_dir=f"at-{step}", log_dir="logs")
    assert resumed.resumed_at_step == step and len(resumed.losses) == 5
    assert_as_in_keras(trained, resumed.model, resumed.history)
    expected = [pytest.approx(row, rel=1e-4) for row in table(folder / "own.csv")]
    assert table("own.csv") == expected and table("logs/history.csv") == expected
    best = script.model()
    best.load_weights("best.weights.h5")
    assert_as_in_keras(trained, best, resumed.history)
    assert scalars("logs/validation")["epoch_loss", epochs - 1] == pytest.approx(resumed.history["val_loss"][-1])
    assert scalars("logs/train")["step_loss", 3 * epochs] == pytest.approx(resumed.losses[-1])


@pytest.mark.slow
def test_a_resume_from_any_kind_of_step_and_after_the_end(stock):
    trained, _ = stock
    last = 3 * len(trained.history.epoch)
    steps = (1, 3, last - 6, last)
    run(keeping(*steps), checkpoint_every=1)
    for step, strategy in zip(steps, ("pp=2,micro_batch_size=4", "tp=2", "dp=2,zero=3", "dp=1"), strict=True):
        result = run(checkpoint_dir=f"at-{step}", strategy=strategy)
        assert_as_in_keras(trained, result.model, result.history)
    again = run(checkpoint_dir="at-1")
    assert again.losses == () and again.stopped_early
    assert_as_in_keras(trained, again.model, again.history)


@pytest.mark.slow
def test_a_longer_run_goes_on_as_if_the_shorter_had_not_ended(stock):
    assert len(run(epochs=5).history["val_loss"]) == 5
    result = run()
    assert_as_in_keras(stock[0], result.model, result.history)
    assert len(run(steps=7, checkpoint_dir="more").history["val_loss"]) == 3  # a cut epoch is validated too
    result = run(steps=12, checkpoint_dir="more")
    assert_as_in_keras(in_stock_keras(epochs=4, steps_per_epoch=3), result.model, result.history)


@pytest.mark.slow
def test_settings_come_from_the_code_after_a_resume():
    def stopping(patience):
        return lambda: [keras.callbacks.EarlyStopping(patience=patience), keras.callbacks.ReduceLROnPlateau(patience=1)]

    def faster():
        built = script.model()
        built.optimizer.learning_rate = 0.125
        return built

    epochs = len(run(callbacks=stopping(2)).history["loss"])
    longer = run(callbacks=stopping(3))
    assert_as_in_keras(in_stock_keras(stopping(3)), longer.model, longer.history)
    assert len(longer.history["loss"]) > epochs and longer.history["learning_rate"][-1] < 0.1
    assert run(callbacks=stopping(99), model=faster, epochs=epochs + 2).history["learning_rate"][epochs] == 0.125


@pytest.mark.slow
@pytest.mark.parametrize("where", ["validation", "on_epoch_end", "on_epoch_begin", "signal"])
def test_a_failure_at_an_epochs_end_leaves_a_checkpoint_from_before_it(where):
    watcher, passes = runs.Watcher(), []

    def fail_in(place, epoch):
        if place == where and epoch == 3:
            raise ValueError("broken")

    def validation():
        fail_in("validation", len(passes))
        if where == "signal" and len(passes) == 3:
            watcher.stop.set()
        passes.append(None)
        yield script.validation()

    def callbacks():
        ends, begins = (lambda e, _: fail_in("on_epoch_end", e)), (lambda e, _: fail_in("on_epoch_begin", e - 1))
        return [*script.stock_callbacks(), keras.callbacks.LambdaCallback(begins, ends)]

    with pytest.raises(StoppedError if where == "signal" else whale.WhaleError):
        run(watcher, callbacks=callbacks, validation_data=validation)
    result = run(callbacks=script.stock_callbacks)
    assert result.resumed_at_step == 12
    assert_as_in_keras(in_stock_keras(script.stock_callbacks), result.model, result.history)


@pytest.mark.slow
def test_a_failure_after_a_callback_has_changed_the_weights_leaves_no_checkpoint_of_that():
    broken = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (epoch - 1))
    with pytest.raises(UserCodeError, match=r"A callback raised an error\. ZeroDivisionError"):
        run(callbacks=[script.Shrink(), broken], checkpoint_every=4)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["step-000000004"]


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [None, 2])
def test_steps_per_epoch_acts_as_in_keras(monkeypatch, repeats):
    once = script.data
    monkeypatch.setattr(script, "data", lambda: once().repeat(repeats))
    options = {"epochs": 5, "steps_per_epoch": 4 if repeats is None else 2}
    run(keeping(5), checkpoint_every=5, **options)
    result = run(checkpoint_dir="at-5", **options)
    assert_as_in_keras(in_stock_keras(**options), result.model, result.history)


@pytest.mark.slow
def test_ema_is_swapped_in_for_validation_and_kept_at_the_end(monkeypatch):
    def averaged(plain=script.model):
        built = plain()
        built.compile(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.8), built.loss, metrics=["accuracy"])
        return built

    def callbacks():
        return [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), keras.callbacks.TensorBoard("board")]

    monkeypatch.setattr(script, "model", averaged)
    run(keeping(5), checkpoint_every=5, epochs=3, callbacks=callbacks, strategy="tp=2")
    result = run(checkpoint_dir="at-5", epochs=3, callbacks=callbacks)
    assert ("epoch_accuracy", 2) in scalars("board/validation")
    assert_as_in_keras(in_stock_keras(callbacks, epochs=3), result.model, result.history)


def test_the_command_prints_the_history_and_keeps_an_earlier_runs_table():
    Path("logs").mkdir()
    Path("logs/history.csv").write_text("earlier")
    name = script.__name__
    line = ["run", f"{name}:model", "--data", f"{name}:validation", "--validation-data", f"{name}:validation"]
    options = ["--strategy", "dp=1", "--epochs", "2", "--batch-size", "12", "--log-dir", "logs", "--json"]
    result = CliRunner().invoke(app, [*line, *options])
    document = json.loads(result.stdout)
    assert {name: len(values) for name, values in document["history"].items()} == dict.fromkeys(
        ("accuracy", "loss", "val_accuracy", "val_loss"), 2
    )
    assert document["history"]["loss"] == pytest.approx(document["losses"]) and "Epoch 2: accuracy" in result.stderr
    assert len(table("logs/history.csv")) == 2 and Path("logs/history-1.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"callbacks": [keras.callbacks.EarlyStopping]}, "hold the class EarlyStopping"),
        ({"callbacks": lambda: None}, "hold a NoneType"),
        ({"callbacks": keras.callbacks.BackupAndRestore("backup")}, "pass --checkpoint-dir"),
        ({"validation_data": lambda: script.data().repeat()}, "Pass --validation-steps"),
        ({"validation_data": lambda: 3}, "The validation data is a int"),
        ({"validation_data": (script.X, script.Y[:3])}, "Data cardinality is ambiguous"),
        ({"validation_data": None, "validation_steps": 2}, "Add --validation-data"),
        ({"batch_size": 4}, "has batches of 8, not 4"),
        ({"log_dir": "/dev/null/logs"}, "Cannot write logs"),
    ],
)
def test_bad_input_is_refused_before_training(options, words):
    with pytest.raises(whale.InputError, match=words):
        run(**options)


@pytest.mark.slow
def test_a_keras_hub_task_takes_lists_of_texts_as_its_own_fit_does():
    from tests.executor.test_hub_tasks import LABELS, TEXTS, text_task

    data = {"data": (TEXTS, LABELS), "validation_data": (TEXTS[:3], LABELS[:3])}
    result = run(model=text_task, **data, batch_size=4, epochs=2, callbacks=None, strategy="dp=2")
    keras.utils.set_random_seed(SEED)
    stock = text_task()
    stock.fit(TEXTS, LABELS, validation_data=data["validation_data"], batch_size=4, epochs=2, verbose=0)
    assert_as_in_keras(stock, result.model, result.history)


class Unfreeze(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch < 2:
            self.model.layers[0].trainable = epoch == 1
            self.model.compile(keras.optimizers.SGD(0.1, momentum=0.9), self.model.loss)
            self.model.make_train_function(force=True)


class Predict(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["mean"] = self.model.predict(script.X, verbose=0).mean()


@pytest.mark.slow
def test_callbacks_can_compile_again_and_predict():
    def callbacks():
        return [Unfreeze(), Predict()]

    run(callbacks=callbacks, epochs=2, strategy="dp=2")
    result = run(callbacks=callbacks, epochs=3, checkpoint_dir=None, strategy="tp=2")
    assert_as_in_keras(in_stock_keras(callbacks, epochs=3), result.model, result.history)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_logs_that_cannot_be_written_cost_one_notice(caplog, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    logs = RunLogs(Path("absent"))
    logs.write_table([])
    logs.add_step(1, 0.5)
    monkeypatch.setattr(RecordWriter, "write", full)
    for number in range(50):  # more than the writer's queue holds
        logs.add_step(number, 0.5)
        logs.add_epoch([(number, {"loss": 0.5, "val_loss": 0.5})])
    logs.close()
    assert caplog.text.count("could not be written") == 1


@pytest.mark.slow
def test_batches_of_changing_length_validate_and_resume(monkeypatch):
    def model():
        pooled = [keras.layers.Embedding(9, 4), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2, "softmax")]
        built = keras.Sequential([keras.Input((None,), dtype="int32"), *pooled])
        built.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return built

    def of_lengths(*lengths):
        batches = [(np.random.default_rng(n).integers(9, size=(4, n)), script.Y[:4]) for n in lengths]
        specs = tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None,), tf.int32)
        dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
        return lambda: dataset.apply(tf.data.experimental.assert_cardinality(len(lengths)))

    for name, value in {"model": model, "data": of_lengths(3, 7, 5, 12), "validation": of_lengths(4, 30)}.items():
        monkeypatch.setattr(script, name, value)
    run(keeping(6), checkpoint_every=6, epochs=3, strategy="dp=2")
    result = run(checkpoint_dir="at-6", epochs=3, strategy="dp=2")
    assert_as_in_keras(in_stock_keras(epochs=3), result.model, result.history)
