import keras
import pytest
from keras import layers

import whale
from tests import models
from tests.models import biased
from tests.parity import assert_parity


def outline(plan):
    return [
        (stage.mesh, {layer.name: layer.split[1].partition(":")[0] for layer in stage.layers if layer.split})
        for stage in plan.stages
    ]


def dense(name, units=12):
    return layers.Dense(units, "tanh", name=name, **biased())


def test_a_replicated_backbone_and_a_split_head_with_spare_devices_as_outer_replicas():
    def build():
        inputs = keras.Input((6,))
        backbone = keras.Sequential([dense("first"), dense("second")], name="backbone")
        backbone.build((None, 6))  # before the scope, as a pretrained one would be
        with whale.replicate(3):
            x = backbone(inputs)
        with whale.split(3):
            x = dense("head", 101)(x)
        return models.compiled(inputs, x)

    run = assert_parity(build, models.mlp_data, cluster="local:7")
    assert outline(run.plan) == [((2, 3), {"backbone/first": "batch", "backbone/second": "batch", "head": "kernel"})]


class Staged(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = dense("first"), dense("second"), dense("head", 5)

    def call(self, x):
        with whale.stage(), whale.replicate(3):
            x = self.first(x)
        with whale.stage(), whale.replicate(2), whale.split(2):
            return self.head(self.second(x))


def staged():
    model = Staged()
    model.compile(models.sgd(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_nested_scopes_inside_call_give_stages_of_different_meshes():
    run = assert_parity(staged, models.mlp_data, "micro_batch_size=2", cluster="local:7")
    assert outline(run.plan) == [((3, 1), {"first": "batch"}), ((2, 2), {"second": "kernel", "head": "kernel"})]
    with pytest.raises(whale.InputError, match="need 7 devices, but local:4 has 4"):
        whale.plan(staged, "local:4", data=models.mlp_data)
    overruled = whale.estimate(staged, "local:4", data=models.mlp_data, strategy="dp=4")
    assert len(overruled.stages) == 1 and "annotations" in overruled.notes[0]


def test_stages_without_counts_share_the_cluster_and_the_planner_picks_micro_batches():
    def build():
        x = inputs = keras.Input((4096,))
        for stage in range(2):
            with whale.stage():
                for number in range(3):
                    x = dense(f"dense_{stage}_{number}", 4096)(x)
        return models.compiled(inputs, x)

    plan = whale.plan(build, "8xV100-16GB", batch_size=65536)
    assert [(stage.mesh, stage.layers[0].name) for stage in plan.stages] == [
        ((4, 1), "dense_0_0"),
        ((4, 1), "dense_1_0"),
    ]
    assert plan.micro_batch_samples < 65536


def test_pins_by_layer_name_need_no_change_to_the_model():
    plan = whale.plan(models.mlp, "local:4", batch_size=8, strategy="replicate=dense*,split=head")
    assert outline(plan) == [((1, 4), {"dense": "batch", "dense_1": "batch", "head": "kernel"})]
    run = assert_parity(models.mlp, models.mlp_data, "stage=head,split=head:2", cluster="local:3")
    assert [stage.mesh for stage in run.plan.stages] == [(1, 1), (1, 2)] and run.plan.stages[1].layers[0].name == "head"


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        ("split=tail", "No layer is named tail. The model has dense, dense_1, head"),
        ("split=head:2+dense:3", "make the counts agree"),
        ("split=head:16", "No weight of head can be split 16 ways"),
        ("split=head,dp=2", "Leave dp, tp, pp, cp, ep and layers out"),
    ],
)
def test_pins_that_cannot_hold_are_refused(strategy, cause):
    with pytest.raises(whale.InputError, match=cause):
        whale.plan(models.mlp, "local:16", batch_size=16, strategy=strategy)
