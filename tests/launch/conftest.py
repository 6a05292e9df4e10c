import pytest

import whale

LLAMA = {
    "model_type": "llama",
    "vocab_size": 32000,
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 5632,
}


@pytest.fixture(scope="session")
def llama():
    return whale.profile(LLAMA, seq_len=2048, precision="bf16")


@pytest.fixture
def priced(llama):
    def priced(strategy, runtime="megatron-core", cluster="16xH100", **options):
        return whale.estimate(llama, cluster, batch_size=32, runtime=runtime, strategy=strategy, **options)

    return priced
