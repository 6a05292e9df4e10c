"""What Whale needs to know of Keras's own callbacks, and of `fit`'s private parts."""

from __future__ import annotations

from typing import Any

import keras
from keras.src.utils.python_utils import pythonify_logs

_CALLBACKS = keras.callbacks

# They only write or send, and change nothing in training.
_WRITERS = (
    _CALLBACKS.CSVLogger,
    _CALLBACKS.OrbaxCheckpoint,
    _CALLBACKS.ProgbarLogger,
    _CALLBACKS.RemoteMonitor,
    _CALLBACKS.TensorBoard,
)

# Attributes that belong to the process, and that `fit` or the callback's hooks make anew.
_OF_THE_PROCESS = {
    _CALLBACKS.Callback: "_model params",
    _CALLBACKS.CSVLogger: "append append_header csv_file keys writer",
    _CALLBACKS.ProgbarLogger: "progbar _called_in_fit",
    _CALLBACKS.TensorBoard: "_batch_trace_context _is_tracing _log_write_dir _prev_summary_state _profiler_started "
    "_should_write_train_graph _summary_module _train_dir _val_dir _writers",
}


def is_for_first_host(callback: keras.callbacks.Callback) -> bool:
    return bool(getattr(callback, "first_host_only", isinstance(callback, _WRITERS)))


def is_stock(callback: keras.callbacks.Callback) -> bool:
    """Whether none of the user's code runs in its hooks."""
    return type(callback).__module__.startswith("keras.") and not isinstance(callback, _CALLBACKS.LambdaCallback)


def own_attributes(callback: keras.callbacks.Callback) -> list[str]:
    others = {name for kind, names in _OF_THE_PROCESS.items() if isinstance(callback, kind) for name in names.split()}
    return [name for name in vars(callback) if name not in others]


def epoch_logs(model: keras.Model, last_logs: dict[str, Any]) -> dict[str, Any]:
    """The metrics' results, unless a custom step returns other logs than those."""
    return plain_logs(model._get_metrics_result_or_logs(last_logs))


def plain_logs(logs: dict[str, Any]) -> dict[str, Any]:
    """As callbacks get them: flat, with a float for each single number."""
    return dict(pythonify_logs(logs))
