"""What stock Keras makes of `script.py` without a break."""

from functools import cache

import keras
import numpy as np

from tests.hosts import script

SEED, STEPS = 3, 10
TRAINING = ["--seed", str(SEED), "--steps", str(STEPS), "--json"]


@cache
def stock():
    keras.utils.set_random_seed(SEED)
    model, dataset, losses = script.model(), script.data(), []
    for batch in [batch for _ in range(3) for batch in dataset][:STEPS]:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(*batch)))
    return losses, model


def assert_unbroken(trained, losses=None):
    """`losses` are those of the last steps."""
    trained = trained if isinstance(trained, keras.Model) else keras.saving.load_model(trained)
    expected, model = stock()
    if losses is not None:
        np.testing.assert_allclose(losses, expected[-len(losses) :], rtol=1e-4, atol=1e-5)
    pairs = zip(
        [*trained.weights, *trained.optimizer.variables], [*model.weights, *model.optimizer.variables], strict=True
    )
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-5, err_msg=ours.path)
