import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def whale_home(tmp_path_factory):
    """Keep the tests away from the user's own database, and start TensorFlow with CPU devices to spare."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHALE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("WHALE_DATABASE_URL", raising=False)
        yield


def pytest_configure():
    import whale

    whale.use_cpu_devices(16)
    import tensorflow as tf

    if os.environ.get("WHALE_TEST_GPU") != "1":
        tf.config.set_visible_devices([], "GPU")
    elif len(tf.config.list_physical_devices("GPU")) < 2:
        pytest.exit('make test-gpu needs two GPUs or more that TensorFlow sees: pip install ".[gpu]"', 2)
    # Parity is defined in float32, which TF32 products would miss.
    tf.config.experimental.enable_tensor_float_32_execution(False)
