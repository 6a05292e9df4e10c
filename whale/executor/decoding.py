"""Let each host decode only the examples that its own devices read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from whale.executor.data_shards import Examples
from whale.executor.devices import HOST_DEVICE
from whale.executor.feeding import same_batch
from whale.executor.metric_cut import Cut, find_cuts
from whale.executor.network import Network
from whale.executor.step import Step
from whale.executor.step_cache import AnyStep
from whale.executor.trainer import Trainer
from whale.ir.graph import WHOLE
from whale.ir.instructions import HOST, Move
from whale.ir.layout import boxes
from whale.profiler import keras_internals
from whale.profiler.batches import Batches
from whale.profiler.preprocessing import preprocessed, task_classes
from whale.profiler.tf_datasets import Decoding, find_decoding


class SharedBatches(Batches):
    """The same batches on every host of a job.

    Where the dataset ends in `map` and `batch`, the hosts compare their examples before the map. After `narrow`, a row
    that no device here reads is not decoded, and holds a copy of another.
    """

    def __init__(self, data: Any, model: keras.Model | None = None) -> None:
        """The batches pass through the preprocessor of a keras-hub task, as in its `fit`."""
        self._model = model
        super().__init__(data, is_for_task=bool(task_classes(model)))

    def _open(self) -> None:
        self._network = Network.current
        self._examples = Examples(self.source.original)
        self._dataset = preprocessed(self._model, self._dataset)
        decoding = find_decoding(self._dataset) if self._network.size > 1 else None
        self._wanted = None
        if decoding:
            with tf.device(HOST_DEVICE):
                self._wanted = tf.Variable(tf.ones(decoding.batch_size, tf.bool), trainable=False)
            self._decode = tf.function(lambda raw: _decoded(decoding, raw, self._wanted), autograph=False)
            raw = decoding.source.batch(decoding.batch_size, decoding.drops_remainder)
            self._dataset = decoding.finish(raw.map(lambda *found: (found, self._decode(found))))

    def _read(self) -> Iterator[Any]:
        """An epoch ends on all hosts when it does on the first."""
        own, like = super()._read(), self.element_spec
        if self._wanted is None:
            while (batch := same_batch(self._network, "next batch", next(own, None), like, self._examples)) is not None:
                yield batch
            return
        while True:
            raw, batch = next(own, (None, None))
            if (agreed := same_batch(self._network, "next examples", raw, like[0], self._examples)) is None:
                return
            yield batch if agreed is raw else self._decode(agreed)

    def narrow(self, step: AnyStep, trainer: Trainer) -> None:
        """`step` is that for the first batch. A model's own step may read any row anywhere."""
        if not isinstance(step, Step) or step.trace.own is not None:
            return
        if self._wanted is not None and len(self._wanted.numpy()) == self.batch_size:
            self._wanted.assign(_rows_read(step, trainer) | _rows_for_metrics(step, trainer))


def _decoded(decoding: Decoding, raw: Any, wanted: tf.Variable) -> Any:
    count = tf.shape(tf.nest.flatten(raw)[0])[0]
    is_read = wanted[:count] | (count < decoding.batch_size)  # a short batch is shared out differently
    examples = tf.nest.map_structure(lambda tensor: tf.boolean_mask(tensor, is_read), raw)
    mapped = tf.data.Dataset.from_tensor_slices(examples).map(decoding.decode, num_parallel_calls=tf.data.AUTOTUNE)
    positions = tf.cumsum(tf.cast(is_read, tf.int32)) - 1
    found = mapped.batch(decoding.batch_size).get_single_element()
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, positions), found)


def _rows_read(step: Step, trainer: Trainer) -> np.ndarray:
    """The first row is always among them: a checkpoint knows the data's order by it."""
    graph, first_row = step.program.graph, 0
    is_read = np.arange(graph.batch_size) == 0
    on_host = (tensor for index in step.program.timing.host_ops for tensor in graph.ops[index].inputs)
    # Such as the count of unmasked labels in the whole batch.
    if not set(graph.inputs).isdisjoint([*on_host, *graph.results]):
        return np.ones_like(is_read)
    for program in step.programs:
        moves = (found for stage in program.stages for segment in stage for found in segment if isinstance(found, Move))
        for tensor, _, target in (move for move in moves if move.source.stage == HOST and move.tensor in graph.inputs):
            mesh = program.meshes[target.stage]
            for bounds, device in zip(
                boxes(program.shape(tensor, target), target.layout, mesh), mesh.devices, strict=True
            ):
                if trainer.network.holds(trainer.devices[device]):
                    start, stop = np.add(bounds[0], first_row if target.row_dim == 0 else 0)
                    is_read[start:stop] = True
        first_row += program.rows
    return is_read


def _rows_for_metrics(step: Step, trainer: Trainer) -> np.ndarray:
    """Metrics need the labels of the rows that this host's devices predict, or of all if the host itself reads them."""
    is_read, metrics = np.zeros(step.program.graph.batch_size, bool), step.trace.metrics
    if metrics is None or metrics.logs is None:
        return is_read | (metrics is not None or keras_internals.has_metrics(trainer.model))
    cuts, first_row = find_cuts(metrics, step.programs), 0
    for program in step.programs:
        cut = cuts[program]
        if not _keeps_rows_apart(cut):
            return np.ones_like(is_read)
        for tensor in cut.of_model:
            home = cut.homes.get(tensor)
            if home is None or cut.shape(tensor, home)[:1] != (program.rows,):
                return np.ones_like(is_read)
            mesh = program.meshes[home.stage]
            for bounds, device in zip(boxes(cut.shape(tensor, home), home.layout, mesh), mesh.devices, strict=True):
                if trainer.network.holds(trainer.devices[device]):
                    is_read[first_row + bounds[0][0] : first_row + bounds[0][1]] = True
        first_row += program.rows
    return is_read


def _keeps_rows_apart(cut: Cut) -> bool:
    """Whether a row of the batch reaches the metrics only beside its own predictions."""
    graph = cut.graph
    of_batch = set(graph.inputs[: len(cut.program.graph.inputs)])
    for index, op in enumerate(graph.ops):
        positions = [position for position, tensor in enumerate(op.inputs) if tensor in of_batch]
        if positions and index in cut.host_ops:
            return False
        if positions and index not in cut.ops:
            rows = {op.rule.dims[at][:1] for at in (*positions, *range(len(op.inputs), len(op.operands)))}
            if len(rows) != 1 or rows & {(), (WHOLE,)}:
                return False
            of_batch.update(op.outputs)
    return of_batch.isdisjoint(graph.results)
