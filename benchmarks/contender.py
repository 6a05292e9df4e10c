"""One process of `two_hosts.py`. It prepares and times training steps as it is told to on standard input."""

import json
import sys
import time
from collections.abc import Callable
from functools import cache

Step = Callable[[], object]


@cache
def alone(name: str, variant: str) -> tuple[Step, dict]:
    import workloads

    model, batches = getattr(workloads, name)(), iter(getattr(workloads, f"{name}_data")())
    model.jit_compile = variant == "xla"
    model.train_on_batch(*next(batches))
    return lambda: float(model.train_function([next(batches)])["loss"]), {}


@cache
def _strategy() -> object:
    import tensorflow as tf

    return tf.distribute.MultiWorkerMirroredStrategy()


@cache
def mirrored(name: str, _: str) -> tuple[Step, dict]:
    """A custom loop, since `fit` fails under this strategy."""
    strategy = _strategy()
    import keras
    import tensorflow as tf
    import workloads

    with strategy.scope():
        model = getattr(workloads, name)()
        model.optimizer.build(model.trainable_variables)
    batches = iter(strategy.experimental_distribute_dataset(getattr(workloads, f"{name}_data")()))

    def replica(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
            loss = tf.nn.compute_average_loss(losses)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(replica, batch), None))
    return lambda: float(step(next(batches))), {}


def whale(name: str, variant: str) -> tuple[Step, dict]:
    """Planned anew each time, for the link as it is then. `variant` is a strategy, or nothing."""
    import workloads

    import whale

    model = whale.parallelize(getattr(workloads, name), strategy=variant or None)
    batches = iter(getattr(workloads, f"{name}_data")())
    model.train_on_batch(*next(batches))
    plan = {"strategy": f"{model.plan.strategy} ({model.plan.runtime})", "predicted": model.plan.estimate.step_time_s}
    return lambda: float(model.train_function(batches)["loss"]), plan


def main(kind: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    steps: dict[str, Step] = {}
    for order, name, variant, *count in map(json.loads, sys.stdin):
        if order == "prepare":
            steps[variant], answer = globals()[kind](name, variant)
            steps[variant]()
        else:
            answer = {"seconds": []}
            for _ in range(*count):
                started = time.perf_counter()
                steps[variant]()
                answer["seconds"].append(time.perf_counter() - started)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
