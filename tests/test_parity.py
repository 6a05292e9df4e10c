from functools import partial

import pytest

from tests import models
from tests.parity import assert_parity

STRATEGIES = ["dp=3", "tp=2", "pp=3,micro_batch_size=2", "dp=2,tp=2,pp=2,micro_batch_size=2"]
BUILDERS = {
    (name, optimizer.__name__): partial(getattr(models, name), optimizer)
    for name in ("cnn", "transformer", "unet")
    for optimizer in (models.sgd, models.adam)
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("name", "optimizer"), BUILDERS)
def test_parity(name, optimizer, strategy):
    assert_parity(BUILDERS[name, optimizer], getattr(models, f"{name}_data"), strategy, zero_gradients=["key/bias"])
