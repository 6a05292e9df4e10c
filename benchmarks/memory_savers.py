"""How much memory each saver really saves, against what the cost model says. Target: within 15%.

CPU devices of one process share one allocator, so both figures are sums over a plan's devices. Run it as
`python -m benchmarks.memory_savers`. Offload is left out: on a CPU it changes only the placement.
"""

import argparse

from benchmarks.accuracy.local import in_a_process

# Each saver, the model on which it matters, the strategy without it, and what it adds.
CASES = [
    ("gradient accumulation", "encoder", "dp=1", "micro_batch_size=8"),
    ("selective recomputation", "encoder", "dp=1", "recompute=selective"),
    ("full recomputation", "encoder", "dp=1", "recompute=full"),
    ("mixed precision", "encoder", "dp=1", "float16"),
    ("sequence parallelism", "encoder", "tp=2", "sequence_parallel=true"),
    ("1F1B over GPipe", "encoder", "pp=2,micro_batch_size=4,schedule=gpipe", "schedule=1f1b"),
    ("ZeRO 1", "deeper", "dp=2,micro_batch_size=2", "zero=1"),
    ("ZeRO 2", "deeper", "dp=2,micro_batch_size=2", "zero=2"),
    ("ZeRO 3", "deeper", "dp=2,micro_batch_size=2", "zero=3"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saver", nargs="?", default="", help="a part of its name; by default all")
    wanted = parser.parse_args().saver.lower()
    cases = [case for case in CASES if wanted in case[0].lower()]
    if not cases:
        parser.error(f"the savers are {', '.join(case[0] for case in CASES)}")
    print(f"{'MiB':<25}{'measured':>20}{'predicted':>20}{'error of saving':>18}")
    for model in dict.fromkeys(case[1] for case in cases):
        own = [(name, without, f"{without},{saver}") for name, used, without, saver in cases if used == model]
        strategies = list(dict.fromkeys(strategy for _, *pair in own for strategy in pair))
        peaks = dict(zip(strategies, (found["memory"] for found in in_a_process(model, strategies, {})), strict=True))
        for name, *pair in own:
            predicted, measured = ([peaks[strategy][at] / 2**20 for strategy in pair] for at in (0, 1))
            error = (predicted[0] - predicted[1]) / (measured[0] - measured[1]) - 1
            spans = "".join(f"{f'{before:.0f} to {after:.0f}':>20}" for before, after in (measured, predicted))
            print(f"{name:<25}{spans}{error:>+18.0%}", flush=True)


if __name__ == "__main__":
    main()
