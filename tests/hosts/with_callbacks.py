"""Run as a program on each of two hosts, each in a folder of its own: callbacks, a resume, and metrics."""

import json
import os
import sys
from pathlib import Path

import keras

import whale
from tests import fit_script as script
from whale.executor import decoding


def main(shared):
    rank = int(os.environ["RANK"])
    (shared / f"host-{rank}").mkdir()
    os.chdir(shared / f"host-{rank}")
    given = {"seed": script.SEED, "validation_data": script.validation, "log_dir": "logs"}

    def run(callbacks, strategy, **options):
        return whale.run(script.model, script.data, strategy=strategy, callbacks=callbacks, **given | options)

    resuming = {"checkpoint_dir": shared / "checkpoints"}
    run(script.callbacks, "tp=2", epochs=4, **resuming)
    resumed = run(script.callbacks, "dp=2", epochs=script.EPOCHS, **resuming)
    resumed.model.save_weights("trained.weights.h5")

    def stop(batch, logs):
        stopping.model.stop_training = rank == 1 and batch == 1

    stopping = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    stopped = run([stopping], "dp=2", epochs=5, log_dir=None)

    rows, rows_for_metrics = [], decoding._rows_for_metrics
    decoding._rows_for_metrics = lambda *arguments: rows.append(rows_for_metrics(*arguments)) or rows[-1]
    narrowed = run(None, "dp=2", epochs=3, log_dir=None)
    evaluated = whale.evaluate(script.model, script.validation, strategy="tp=2", **resuming)
    found = {"resumed": resumed.history, "stopped": len(stopped.losses), "narrowed": narrowed.history}
    print(json.dumps(found | {"rows": int(rows[0].sum()), "evaluated": evaluated}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
