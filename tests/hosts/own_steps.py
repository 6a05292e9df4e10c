"""Each host of a job runs this: models with their own steps, and one whose lengths vary, against stock Keras."""

import os
import sys

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import numpy as np  # noqa: E402

from tests import own_steps  # noqa: E402
from tests.executor.test_changing_shapes import attending, sentences  # noqa: E402

CASES = {
    "gan": (own_steps.gan, own_steps.images, "dp=2,zero=3"),
    "wgan": (own_steps.wgan, own_steps.images, "dp=2"),
    "vae": (own_steps.vae, own_steps.images, "pp=2,micro_batch_size=3"),
    "distiller": (own_steps.distiller, own_steps.labelled, "dp=2,zero=1"),
    "simclr": (own_steps.simclr, own_steps.labelled, "tp=2"),
    "diffusion": (own_steps.diffusion, own_steps.images, "dp=2"),
    "lengths": (attending, lambda: sentences((3, 7, 5, 2)), "dp=2"),
}


def fitted(build, data, strategy=None):
    keras.utils.set_random_seed(3)
    model = whale.parallelize(build, strategy=strategy) if strategy else build()
    return model, model.fit(data(), shuffle=False, verbose=0).history


def main(names):
    trained = {name: fitted(*CASES[name]) for name in names}
    for name in names[int(os.environ["RANK"]) :: 2]:  # each host checks half, with what it reads from the other
        (ours, our_logs), (theirs, their_logs) = trained[name], fitted(*CASES[name][:2])
        for key in their_logs:
            np.testing.assert_allclose(our_logs[key], their_logs[key], 1e-4, 1e-5, err_msg=f"{name}: {key}")
        for own, other in zip(ours.weights, theirs.weights, strict=True):
            np.testing.assert_allclose(own.numpy(), other.numpy(), 1e-4, 1e-5, err_msg=f"{name}: {own.path}")
        if name == "lengths":
            assert ours._whale_steps.trainer.is_compiled(next(iter(sentences((6,)))))
        print(name)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
