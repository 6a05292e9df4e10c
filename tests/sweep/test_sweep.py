"""Everything that `keras.layers`, `keras.losses` and `keras.optimizers` export has parity, or is in docs/keras.md."""

import re
from pathlib import Path

import keras
import pytest

import whale
from tests.sweep.harness import ONE_MICRO_BATCH, PIPELINE, REPLICAS, of_layers, of_losses, of_optimizer, sweep
from tests.sweep.layer_cases import DATA, LAYERS, MIXING, custom
from tests.sweep.loss_cases import BATCH_WIDE, LOSSES
from tests.sweep.optimizer_cases import OPTIMIZERS

# Helpers and base classes, which compute nothing. Keras 3 refuses to make its `legacy` optimizers.
NOT_TRAINED = {"get", "serialize", "deserialize", "legacy", "schedules", "Input", "InputLayer", "InputSpec"}
NOT_TRAINED |= {"Layer", "Wrapper", "Loss", "Optimizer", "LearningRateSchedule"}
FOREIGN = {"FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper"}

# The cases for which a device may hold all samples. A sparse tensor has no dim for them.
UNSPLIT = {"CategoryEncoding-sparse", "HashedCrossing", "TextVectorization-any_length"}


def uncovered(module, covered):
    """Another name for something that is covered is covered too."""
    exports = {name: value for name, value in vars(module).items() if name[0] != "_" and name not in NOT_TRAINED}
    return [name for name, value in exports.items() if value not in covered]


def test_every_export_has_a_case():
    layers = [case.export for cases in (*LAYERS.values(), MIXING) for case in cases]
    assert not uncovered(keras.layers, [getattr(keras.layers, name) for name in (*layers, *FOREIGN)])
    assert not uncovered(keras.losses, [getattr(keras.losses, case.export) for case in (*LOSSES, *BATCH_WIDE)])
    settings = [type(value) for make in OPTIMIZERS.values() for value in make().values()]
    assert not uncovered(keras.optimizers, [*(getattr(keras.optimizers, name) for name in OPTIMIZERS), *settings])
    assert not uncovered(keras.optimizers.schedules, settings)


def listed_under(heading):
    """The names in the first column of a section's table."""
    page = (Path(__file__).parents[2] / "docs/keras.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"^\|(.*?)\|", section, re.M) for name in re.findall(r"`(\w+)`", cell)}


def test_the_docs_list_just_the_exceptions():
    assert listed_under("What cannot take micro-batches") == {case.export for case in (*MIXING, *BATCH_WIDE)}
    assert listed_under("Layers that wrap another program") == FOREIGN


def test_ctc_splits_by_batch():
    assert not sweep(*of_losses([case for case in LOSSES if case.name == "CTC"]), [REPLICAS])


@pytest.mark.slow
@pytest.mark.parametrize("family", LAYERS)
def test_layers(family):
    assert sweep(*of_layers(LAYERS[family])).keys() <= UNSPLIT


@pytest.mark.slow
def test_adam_gets_each_row_of_a_lookup_whose_length_depends_on_the_text():
    cases = [case for case in LAYERS["features"] if case.name == "TextVectorization:any_length"]
    strategies = [REPLICAS, PIPELINE, "dp=3,zero=3", "tp=2,recompute=full"]
    sweep(*of_layers(cases, lambda: keras.optimizers.Adam(0.01, global_clipnorm=0.1)), strategies)


@pytest.mark.slow
def test_a_frozen_saved_model_splits_by_batch(tmp_path):
    exported = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "tanh")])
    exported(DATA["vector"])
    exported.export(tmp_path, verbose=False)

    def frozen(kind, x):
        layer = kind(str(tmp_path))
        layer.trainable = False
        return layer(x)

    assert not sweep(*of_layers([custom("TFSMLayer", "vector", frozen)]))


@pytest.mark.slow
def test_losses():
    """Only the hinges' question, whether all labels are 0 or 1, is about the whole batch."""
    assert sweep(*of_losses(LOSSES, weighted=True)) == {"loss": {"All"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    assert not sweep(*of_optimizer(lambda: getattr(keras.optimizers, name)(**OPTIMIZERS[name]())))


@pytest.mark.slow
def test_layers_that_mix_samples_have_parity_on_replicas():
    sweep(*of_layers(MIXING), [REPLICAS])


@pytest.mark.slow
def test_layers_that_mix_samples_take_micro_batches_ahead_of_all_weights():
    sweep(*of_layers([case.on_data() for case in MIXING if case.export != "BatchNormalization"]), [PIPELINE])


@pytest.mark.slow
def test_batch_wide_losses_have_parity_without_micro_batches():
    sweep(*of_losses(BATCH_WIDE), [REPLICAS, ONE_MICRO_BATCH])


@pytest.mark.slow
@pytest.mark.parametrize("case", [*MIXING, *BATCH_WIDE], ids=lambda case: case.name)
def test_what_needs_the_whole_batch_is_refused_micro_batches(case):
    is_loss = any(case is loss for loss in BATCH_WIDE)
    build, data = of_losses([case]) if is_loss else of_layers([case])
    cause = f"Micro-batches would change the result: .* {'loss' if is_loss else case.name}.* (whole batch|all samples)"
    with pytest.raises(whale.InputError, match=cause):
        whale.estimate(build, "local:2", data=data, strategy=PIPELINE)
