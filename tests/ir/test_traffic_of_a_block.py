"""The collectives that one block of a Llama lowers to."""

from collections import Counter

import pytest

import whale
from tests.tiny_configs import TINY
from whale.ir.binding import bind
from whale.ir.instructions import HOST, Move
from whale.ir.program import Program
from whale.ir.structure import Structure


@pytest.fixture(scope="module", params=[64, 16], ids=["long", "shorter than a head"])
def profile(request):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
    return whale.profile(TINY["llama"] | sizes | {"max_position_embeddings": 64}, seq_len=request.param)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("tp=2", {"all_reduce": 2}),
        ("tp=2,sequence_parallel=true", {"all_gather": 2, "reduce_scatter": 2}),
        ("cp=2", {"all_gather": 2}),
        ("cp=2,tp=2,cp_mode=all_to_all", {"all_to_all": 4, "all_reduce": 2}),
    ],
)
def test_a_block_needs_no_more_collectives_than_its_textbook_form(profile, strategy, expected):
    plan = whale.estimate(profile, "4xH100", batch_size=64, strategy=strategy, runtime="megatron")
    structure = Structure(profile.at(64))
    program = Program(structure, bind(plan, structure), 64)
    steps = program.lower(program.ops_of(structure.blocks[-1]))
    moves = [step for step in steps if isinstance(step, Move) and step.source.stage != HOST and step.kind != "slice"]
    assert Counter(move.kind for move in moves) == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_cp_shares_out_every_product_also_for_a_single_sequence(profile, batch_size):
    plan = whale.estimate(profile, "4xH100", batch_size=batch_size, strategy="cp=4")
    structure = Structure(profile.at(batch_size))
    program = Program(structure, bind(plan, structure), batch_size)
    ops = enumerate(structure.graph.ops)
    products = [at for at, op in ops if op.rule.family == "product" and op.outputs[0] in structure.graph.from_data]
    assert {program.share(program.compute(at)) for at in products} == {0.25}
