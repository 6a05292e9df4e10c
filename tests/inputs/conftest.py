import json

import pytest

import whale


@pytest.fixture(scope="session")
def documents():
    """A real profile and a real plan, as the text of their files."""
    import keras

    def model():
        built = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(4)])
        built.compile("sgd", "mse")
        return built

    profile = whale.profile(model)
    plan = whale.estimate(profile, "4xT4", batch_size=8, strategy="tp=2,pp=2,micro_batch_size=4")
    return {"profile": json.dumps(profile.to_dict(), indent=1), "plan": json.dumps(plan.to_dict(), indent=1)}
