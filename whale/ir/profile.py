"""A profile: a model's graph with its costs, for every batch size."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from whale.errors import InputError
from whale.ir import records
from whale.ir.checks import check_costs
from whale.ir.graph import Graph, Op, elements, traffic_bytes

FORMAT = 1


@dataclass(frozen=True)
class Profile:
    """What `whale.profile` returns. Pass it wherever a MODEL is planned or estimated."""

    id: str
    name: str
    graph: Graph = field(repr=False)
    # True when the graph does not scale with the batch, and so holds for its own batch size only.
    fixed_batch: bool = False
    seq_len: int | None = None
    format: int = FORMAT
    jit_compile: bool | None = None  # whether the model asks for XLA; None leaves that to the devices
    lora: int | None = None  # the rank of the adapters that it trains in place of its weights
    # For a preset or a config: its `Architecture` as JSON, from which a recipe writes the model's flags.
    architecture: dict[str, Any] | None = field(default=None, repr=False, hash=False)

    @cached_property
    def parameters(self) -> int:
        """Trainable and frozen weights, as Keras counts them."""
        graph = self.graph
        return sum(elements(graph.tensors[v.tensor].shape) for v in graph.variables if v.role != "seed")

    @property
    def active_parameters(self) -> int:
        """Those that one token uses: of routed experts, only the chosen."""
        graph, unused = self.graph, {}
        for op in graph.ops:
            weights = [tensor for tensor in op.inputs if tensor not in graph.from_data] if op.routing else []
            for tensor in (*weights, *(read for index in graph.upstream(weights) for read in graph.ops[index].inputs)):
                shape = graph.tensors[tensor].shape
                if op.routing and tensor in graph.variable_of and op.routing.experts in shape:
                    unused[tensor] = elements(shape) // op.routing.experts * (op.routing.experts - op.routing.chosen)
        return self.parameters - sum(unused.values())

    @property
    def trainable_parameters(self) -> int:
        graph = self.graph
        return sum(elements(graph.tensors[v.tensor].shape) for v in graph.variables if v.role == "trainable")

    @property
    def flops_per_sample(self) -> int:
        """Forward FLOPs of the matrix products and convolutions, a multiply-add counting as two."""
        graph = self.graph
        counts = [op.flops for op in graph.ops if op.rule.family == "product"]
        return sum(counts) // graph.batch_size if self.fixed_batch else sum(graph.resized(count, 1) for count in counts)

    @property
    def precision(self) -> str:
        """The Keras policy under which the largest product runs, or the narrower format that it is priced in."""
        graph = self.graph
        if graph.product_format:
            return graph.product_format
        if graph.half_dtype:
            return f"mixed_{graph.half_dtype}"
        products = (op for op in graph.ops if op.rule.family == "product")
        largest = max(products, key=lambda op: op.flops, default=None)
        tensors = largest.outputs if largest else [variable.tensor for variable in graph.variables]
        dtypes = (graph.tensors[tensor].dtype for tensor in tensors)
        return next((dtype for dtype in dtypes if dtype in ("float16", "bfloat16", "float32", "float64")), "float32")

    @property
    def attention(self) -> str:
        return "flash" if self.graph.flash_attention else "standard"

    def with_kernels(self, **kernels: Any) -> Profile:
        """The same ops, to be priced with other values of the graph's fields for the cost model, such as `fusion`."""
        changes = tuple((name, value) for name, value in kernels.items() if getattr(self.graph, name) != value)
        if changes and changes not in self._derived:  # equal calls share one result, and so all that is cached on it
            self._derived[changes] = replace(self, graph=replace(self.graph, **kernels))
        return self._derived[changes] if changes else self

    @cached_property
    def _derived(self) -> dict[object, Any]:
        return {}

    @cached_property
    def smallest_graph(self) -> Graph:
        return self.graph if self.fixed_batch else self.graph.with_batch_size(1)

    @cached_property
    def fingerprint(self) -> str:
        """The model's identity as far as a plan depends on it. It outlives changes of op and of automatic name."""
        graph = self.graph
        weights = [(graph.tensors[v.tensor], v.role) for v in graph.variables if v.role != "seed"]
        return records.digest(weights)

    def at(self, batch_size: int) -> Graph:
        if not self.fixed_batch:
            last = self._derived.get("batch")  # a sweep over strategies asks for one batch size again and again
            if last is None or last.batch_size != batch_size:
                last = self._derived["batch"] = self.graph.with_batch_size(batch_size)
            return last
        if batch_size != self.graph.batch_size:
            raise InputError(
                f"{self.name} does not scale with its batch, and this profile is for a batch of "
                f"{self.graph.batch_size}, not {batch_size}. Profile the model with --batch-size {batch_size}."
            )
        return self.graph

    def op_rows(self) -> list[dict[str, Any]]:
        """Each op's FLOPs, bytes, shapes and parameters: for one sample, or for the fixed batch."""
        graph = self.smallest_graph
        rows = []
        for index, op in enumerate(graph.ops):
            first_used = [t for t in set(op.inputs) if t in graph.variable_of and graph.consumers[t][0] == index]
            weights = [t for t in first_used if graph.variables[graph.variable_of[t]].role != "seed"]
            rows.append(
                {
                    "name": op.name,
                    "type": op.type,
                    "layer": op.layer,
                    "flops": op.flops,
                    "backward_flops": round(op.flops * op.backward.flops_ratio) if op.backward else 0,
                    "bytes": traffic_bytes(op, [graph.tensors[tensor].bytes for tensor in op.operands]),
                    "parameters": sum(elements(graph.tensors[tensor].shape) for tensor in weights),
                    **self._shapes(op),
                }
            )
        return rows

    def _shapes(self, op: Op) -> dict[str, list[list[int | str]]]:
        def symbolic(tensor: int) -> list[int | str]:
            pairs = zip(self.smallest_graph.tensors[tensor].shape, self.graph.tensors[tensor].shape, strict=True)
            return [one if one == traced else _with_batch(one, traced // one, self.graph) for one, traced in pairs]

        return {"input_shapes": list(map(symbolic, op.inputs)), "output_shapes": list(map(symbolic, op.outputs))}

    def to_dict(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in ("parameters", "trainable_parameters", "flops_per_sample")}
        return {"format": self.format, "id": self.id, **totals, **records.to_json(self, compact=True)}

    @classmethod
    def from_dict(cls, document: object, what: str = "The profile") -> Profile:
        records.check_format(document, FORMAT, what)
        profile = records.from_json(cls, document, what)
        profile.graph.check()
        check_costs(profile.graph, what)
        return profile


def _with_batch(size: int, growth: int, graph: Graph) -> str:
    factors = [str(size)] if size > 1 else []
    while growth > 1:
        factors.append("batch")
        growth //= graph.batch_size
    return "*".join(factors)
