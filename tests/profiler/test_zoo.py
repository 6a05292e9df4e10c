import keras
import numpy as np
import pytest
import tensorflow as tf

from whale.errors import InputError
from whale.inputs.configs import read_architecture
from whale.inputs.models import Config
from whale.profiler import keras_internals
from whale.profiler.models import load_model
from whale.profiler.zoo import build

VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, POSITIONS, SEQ = 37, 24, 40, 2, 4, 2, 16, 7
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "n_inner": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": POSITIONS,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8,
}
FAMILIES = [
    *((family, {}) for family in ("bert", "gpt2", "llama", "mistral", "qwen2", "mixtral")),
    ("llama", {"rope_scaling": LLAMA3_ROPE}),
]
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(3, SEQ), dtype="int32")


def tiny(family, precision="float32", input_names=(), **settings):
    keras.utils.set_random_seed(0)
    return build(read_architecture({"model_type": family, **SIZES, **settings}, SEQ), precision, input_names)


@pytest.fixture
def weightless():
    with keras_internals.without_allocating():
        yield


def classic_count(family, tied=True):
    block = 4 * (HIDDEN * HIDDEN + HIDDEN) + 2 * HIDDEN * INNER + INNER + HIDDEN + 4 * HIDDEN
    shared = VOCAB * HIDDEN * (1 if tied else 2) + POSITIONS * HIDDEN + LAYERS * block + 2 * HIDDEN
    segments_and_head = 2 * HIDDEN + HIDDEN * HIDDEN + 3 * HIDDEN + VOCAB
    return shared + (segments_and_head if family == "bert" else 0)


def rotary_count(head_dim=HIDDEN // HEADS, tied=False, biases=False, experts=0):
    attention = 2 * HIDDEN * head_dim * (HEADS + KV_HEADS) + biases * head_dim * (HEADS + 2 * KV_HEADS)
    feedforward = 3 * HIDDEN * INNER * max(experts, 1) + HIDDEN * experts
    return VOCAB * HIDDEN * (1 if tied else 2) + LAYERS * (attention + feedforward + 2 * HIDDEN) + HIDDEN


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("bert", {}, classic_count("bert")),
        ("bert", {"tie_word_embeddings": False}, classic_count("bert", tied=False)),
        ("gpt2", {}, classic_count("gpt2")),
        ("gpt2", {"tie_word_embeddings": False}, classic_count("gpt2", tied=False)),
        ("llama", {}, rotary_count()),
        ("llama", {"head_dim": 10, "tie_word_embeddings": True}, rotary_count(head_dim=10, tied=True)),
        ("llama", {"rope_scaling": LLAMA3_ROPE}, rotary_count()),
        ("llama", {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True}, rotary_count(tied=True)),
        ("mistral", {"head_dim": 8}, rotary_count(head_dim=8)),
        ("mistral", {"tie_word_embeddings": True}, rotary_count(tied=True)),
        ("qwen2", {}, rotary_count(biases=True)),
        ("qwen2", {"tie_word_embeddings": True}, rotary_count(biases=True, tied=True)),
        ("mixtral", {}, rotary_count(experts=8)),
        ("mixtral", {"num_local_experts": 3, "tie_word_embeddings": True}, rotary_count(experts=3, tied=True)),
    ],
)
def test_parameter_counts_follow_the_formulas(weightless, family, settings, expected):
    assert tiny(family, **settings).count_params() == expected


@pytest.mark.parametrize(
    ("preset", "parameters", "output"),
    [
        ("gpt2", 124_439_808, (None, 1024, 50257)),
        ("bert-large", 335_174_458, (None, 512, 30522)),
        ("llama3-8b", 8_030_261_248, (None, 8192, 128256)),
        ("resnet50", 25_636_712, (None, 1000)),
        ("resnet50-100k", 25_636_712 + 99_000 * 2049, (None, 100_000)),
    ],
)
def test_presets_have_their_published_size_and_allocate_nothing(weightless, preset, parameters, output):
    model = build(read_architecture(preset), "float32")
    assert (model.count_params(), model.output_shape) == (parameters, output)
    assert not any(map(keras_internals.is_allocated, model.weights))


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_a_model_without_weights_can_be_traced(weightless, family, settings):
    model = tiny(family, num_hidden_layers=1, **settings)
    variables = model.trainable_variables + model.non_trainable_variables

    def forward(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True)), initialize_variables=False):
            return model(TOKENS, training=True)

    specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
    traced = tf.function(forward, autograph=False).get_concrete_function(specs)
    assert traced.output_shapes == (3, SEQ, VOCAB)
    assert not any(map(keras_internals.is_allocated, model.weights))


@pytest.mark.parametrize(
    ("family", "settings"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (at > 1)) for at, case in enumerate(FAMILIES)],
)
def test_each_family_trains_and_reloads(family, settings, tmp_path):
    model = tiny(family, num_hidden_layers=1, **settings)
    before = [weight.numpy() for weight in model.trainable_weights]
    loss = model.train_on_batch(TOKENS, TOKENS[::-1])
    assert loss == pytest.approx(np.log(VOCAB), rel=0.05)
    unchanged = [w.path for w, old in zip(model.trainable_weights, before, strict=True) if (w.numpy() == old).all()]
    assert [path for path in unchanged if not path.endswith("key/bias")] == []
    assert not any(type(layer).__module__.startswith("whale") for layer in model.layers)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(TOKENS), model(TOKENS))


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_mixed_precision_traces_without_control_flow(family, settings, precision):
    model = tiny(family, precision, ("token_ids", "padding_mask"), num_hidden_layers=1, **settings)
    assert keras.config.dtype_policy().name == "float32"
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (precision == "mixed_float16")

    def loss(tokens):
        logits = model({"token_ids": tokens, "padding_mask": tokens > 0}, training=True)
        assert (logits.dtype.name, logits.shape) == (precision.removeprefix("mixed_"), (3, SEQ, VOCAB))
        return model.loss(tokens, logits)

    graph = tf.function(loss, autograph=False).get_concrete_function(tf.constant(TOKENS)).graph
    assert not {op.type for op in graph.get_operations()} & {"If", "StatelessIf", "While", "StatelessWhile"}


@pytest.mark.parametrize(
    ("family", "settings", "reach"),
    [
        ("gpt2", {}, SEQ),
        ("llama", {}, SEQ),
        ("mistral", {"sliding_window": 3}, 3),
        ("mixtral", {"sliding_window": 3}, 3),
        ("qwen2", {"sliding_window": 3}, SEQ),
        ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 0}, 3),
        ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}, SEQ),
    ],
)
def test_a_token_reaches_only_later_positions_in_its_window(family, settings, reach):
    model = tiny(family, num_hidden_layers=1, **settings)
    other = TOKENS.copy()
    other[:, 1] = (other[:, 1] + 1) % VOCAB
    changed = np.abs(model(TOKENS) - model(other)).max(axis=(0, 2)) > 1e-7
    assert np.flatnonzero(changed).tolist() == list(range(1, min(1 + reach, SEQ)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_theta": 10}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen2", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("gpt2", {"activation_function": "relu"}),
        ("bert", {"layer_norm_eps": 0.1}),
    ],
)
def test_settings_change_the_maths_and_survive_saving(family, settings):
    plain = tiny(family, num_hidden_layers=1, initializer_range=0.3)
    changed = tiny(family, num_hidden_layers=1, **settings)
    changed.set_weights(plain.get_weights())
    assert np.abs(plain(TOKENS) - changed(TOKENS)).max() > 1e-3
    rebuilt = keras.Model.from_config(changed.get_config())
    rebuilt.set_weights(plain.get_weights())
    np.testing.assert_array_equal(rebuilt(TOKENS), changed(TOKENS))


def test_llama3_scaling_changes_the_maths_only_by_its_factor():
    plain = tiny("llama", initializer_range=0.3)
    values = {weight.path: weight.numpy() for weight in plain.weights}
    differences = []
    for factor in (1, 8):
        scaled = tiny("llama", rope_scaling=LLAMA3_ROPE | {"factor": factor})
        for weight in scaled.weights:
            weight.assign(values[weight.path])
        differences.append(np.abs(plain(TOKENS) - scaled(TOKENS)).max())
    assert differences[0] < 1e-4 < 1e-2 < differences[1]


@pytest.mark.parametrize("balanced", [False, True])
def test_the_router_loss_is_added_only_when_the_config_asks(balanced):
    model = tiny("mixtral", output_router_logits=balanced, router_aux_loss_coef=0.5)
    model(TOKENS, training=True)
    assert len(model.losses) == balanced * LAYERS
    # A near-even router scores about experts_per_token, as in Transformers.
    assert float(sum(model.losses)) == pytest.approx(balanced * 0.5 * 2, rel=0.5)


def test_dictionary_inputs_carry_padding_and_segments():
    model = tiny("bert", input_names=("padding_mask", "segment_ids", "token_ids"))
    batch = {"token_ids": TOKENS, "segment_ids": 0 * TOKENS, "padding_mask": np.tile(np.arange(SEQ) < 5, (3, 1))}
    repadded = np.where(batch["padding_mask"], TOKENS, 0)
    np.testing.assert_allclose(model(batch)[:, :5], model(batch | {"token_ids": repadded})[:, :5], atol=1e-6)
    assert np.abs(model(batch) - model(batch | {"segment_ids": 0 * TOKENS + 1})).max() > 1e-3


def test_variable_paths_are_readable_and_do_not_depend_on_earlier_models(weightless):
    source = Config({"model_type": "mixtral", **SIZES}, "float32")
    first, second = ([weight.path for weight in load_model(source).weights] for _ in range(2))
    assert first == second
    assert "transformer_layer_1/self_attention/query/kernel" in first


@pytest.mark.parametrize("names", [("input_ids",), ("padding_mask",), ("token_ids", "segment_ids")])
def test_unknown_inputs_are_refused_and_the_policy_is_restored(names):
    with pytest.raises(InputError, match="takes token_ids"):
        tiny("llama", "mixed_bfloat16", names)
    assert keras.config.dtype_policy().name == "float32"


def test_an_unknown_precision_and_a_dictionary_of_images_are_refused():
    with pytest.raises(InputError, match="mixed_bfloat16"):
        tiny("gpt2", "int8")
    with pytest.raises(InputError, match="one tensor of images"):
        build(read_architecture("resnet50"), "float32", ("image",))
