"""Which rows a host must decode, so that metrics still see the whole batch's labels."""

from types import SimpleNamespace

import keras
import pytest

import whale
from tests import fit_script as script
from whale.executor import decoding
from whale.executor.parallel_model import steps_of


class LargestLabel(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.max(y_true))


@pytest.mark.parametrize(("metric", "rows"), [("accuracy", [4, 5, 6, 7]), (LargestLabel, list(range(8)))])
def test_the_second_of_two_hosts_decodes_its_half_unless_a_metric_reads_all_labels(metric, rows):
    model = script.model()
    model.compile("sgd", model.loss, metrics=[metric if isinstance(metric, str) else metric()])
    parallel = whale.parallelize(model, "local:2", strategy="dp=2,micro_batch_size=4")
    parallel.make_train_function()
    step, devices = steps_of(parallel).prepare(next(iter(script.data()))), steps_of(parallel).trainer.devices
    second = SimpleNamespace(model=model, devices=devices, network=SimpleNamespace(holds=devices[1].__eq__))
    assert decoding._rows_for_metrics(step, second).nonzero()[0].tolist() == rows
