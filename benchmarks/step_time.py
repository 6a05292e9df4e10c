"""Whale's step on one device against stock Keras's, and the cost model's prediction for it.

Target: at most 1.05 times stock Keras. Both go through `fit`, take turns, and are compared by their medians.
"""

import itertools
import statistics
import time

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import workloads  # noqa: E402

ROUNDS, STEPS = 5, 4


def step_times(model: keras.Model, data: object) -> list[float]:
    marks: list[float] = []
    timer = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: marks.append(time.perf_counter()))
    model.fit(data, steps_per_epoch=STEPS + 1, callbacks=[timer], verbose=0, shuffle=False)
    return [after - before for before, after in itertools.pairwise(marks)]


def main() -> None:
    print(f"{'workload':<12}{'stock':>9}{'Whale':>9}{'ratio':>7}{'predicted':>11}")
    for name in ("encoder", "wide_head"):
        build, data = getattr(workloads, name), getattr(workloads, f"{name}_data")()
        stock, ours = build(), whale.parallelize(build, strategy="dp=1")
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for found, model in zip(times, (stock, ours), strict=True):
                found += step_times(model, data)
        stock_s, ours_s = map(statistics.median, times)
        print(
            f"{name:<12}{stock_s:>8.3f}s{ours_s:>8.3f}s{ours_s / stock_s:>7.2f}{ours.plan.estimate.step_time_s:>10.3f}s"
        )


if __name__ == "__main__":
    main()
