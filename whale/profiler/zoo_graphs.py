"""The graph of a deep config, from a trace of a few of its blocks."""

from __future__ import annotations

from whale.inputs.architecture import Architecture
from whale.ir.graph import Graph
from whale.profiler import depth, keras_internals, zoo
from whale.profiler.batches import spec_from_model
from whale.profiler.profiling import Profiler


def deep_graph(architecture: Architecture, precision: str, lora: int | None = None) -> Graph | None:
    """None where the result would not be exact, or no quicker."""
    sample = depth.sample(architecture)
    if architecture.layers <= len(sample.layers) or architecture.router_loss_weight:  # every block adds to that loss
        return None
    with keras_internals.fresh_names(), keras_internals.without_allocating():
        model = zoo.build(architecture.with_layers(sample.layers), precision, lora=lora)
    graph = Profiler(model, spec_from_model(model, architecture.seq_len), None).probe()
    return graph and depth.deepen(graph, sample.templates)
