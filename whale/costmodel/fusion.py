"""What each op costs once a runtime has merged ops into kernels. It follows from the graph alone, whatever the plan.

Connected ops that only pass over memory form a *region*. It reads each input once, writes only what leaves it, and
is one kernel. Each op is charged the traffic of its own operands, so that times still add up op by op.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from whale.costmodel.block_kernels import mark_block
from whale.costmodel.charge import Charge
from whale.ir.attention import Attention, find_attention, rearranging_ops, visible_share
from whale.ir.dimensions import UnionFind
from whale.ir.graph import Graph, Op, elements
from whale.ir.structure import Structure

_OWN_KERNELS = ("Pool", "CrossEntropy", "Resize", "TopK", "GatherV2")
_LAYOUT = ("Transpose", "Tile")  # a library's strided kernels need neither
_REPEATS = ("Tile", "BroadcastTo")
_NOMINAL_FLOPS_PER_BYTE = 150  # of a GPU; it only apportions the host's time

_found: WeakKeyDictionary[Structure, dict[int, Charge]] = WeakKeyDictionary()


def charge_of(structure: Structure, op: int) -> Charge:
    charges = _found.get(structure) or _found.setdefault(structure, {})
    if op not in charges:
        starts, segment = (*structure.segments, len(structure.units)), structure.segment_of_op(op)
        ops = range(structure.units[starts[segment]].ops.start, structure.units[starts[segment + 1] - 1].ops.stop)
        charges.update(_Segment(structure, ops).charges)
    return charges[op]


def prepares_weights(graph: Graph, op: Op) -> bool:
    """Whether an op only casts or rearranges a weight, which a library stores ready for use."""
    is_plain = op.type in ("Cast", "Transpose") or op.rule.family == "view"
    return is_plain and op.outputs[0] in graph.from_weights and op.outputs[0] not in graph.from_data


def choices_of(graph: Graph, op: Op) -> list[int]:
    """What a routed op gets from its router: each token's experts, and their weights."""
    pairs = ((tensor, dims) for tensor, dims in zip(op.inputs, op.rule.dims, strict=False) if tensor in graph.from_data)
    return [tensor for tensor, dims in pairs if op.rule.sums[0] in dims or "int" in graph.tensors[tensor].dtype]


class _Segment:
    def __init__(self, structure: Structure, ops: range) -> None:
        self._graph = graph = structure.graph
        self._ops, self._rows = ops, structure.row_gradient_ops
        # Whale's executor leaves random numbers to TensorFlow's own kernels, so XLA reads them from memory.
        self._drawn = {graph.ops[index].outputs[0] for index in ops if "RandomUniform" in graph.ops[index].type}
        self.charges = {index: self._alone(index) for index in ops}
        attentions = list(find_attention(graph, ops))
        self._attending = {index for found in attentions for index in found.between}
        self._repeats = self._repeats_of_keys(attentions) if graph.flash_attention else {}
        if graph.fusion != "none":
            for region in self._regions():
                self._fuse(region)
        if graph.fusion == "library":
            self._use_library()
        for index in ops if graph.fused_loss else ():
            if "CrossEntropy" in graph.ops[index].type:
                self._fuse_loss(index)
        self._add_up_gradients()
        for attention in attentions:
            self._attend(attention)
        self._spread_launches()
        mark_block(structure, self.charges)

    def _free(self, index: int) -> Charge:
        count = len(self._graph.ops[index].operands)
        self.charges[index] = Charge([0.0] * count, [0.0] * count)
        return self.charges[index]

    def _alone(self, index: int) -> Charge:
        op = self._graph.ops[index]
        inputs, outputs, runs = len(op.inputs), len(op.outputs), op.rule.family != "view"
        forward = [float(runs)] * (inputs + outputs)
        if op.rule.family == "lookup":  # it touches only the part of its first input that it copies
            forward = [0.0] + [1.0] * (inputs - 1) + [2.0] * outputs
        if op.routing:
            return self._routed(op)
        if not op.backward or index in self._rows:
            return Charge(
                forward, [0.0] * len(forward), runs, 0, [1] if index in self._rows and op.type != "Cast" else []
            )
        return Charge(forward, list(op.backward.passes), runs, op.backward.kernels, list(op.backward.saves))

    def _routed(self, op: Op) -> Charge:
        """Its products are charged for its weights. A library keeps what it makes, and Whale makes it again."""
        of_data = [float(tensor in self._graph.from_data) for tensor in op.operands]
        forward = [*of_data[:-2], 1.0, 1.0]
        if not op.backward:
            return Charge(forward, [0.0] * len(forward), 1)
        backward = [passes * part for passes, part in zip(op.backward.passes, of_data, strict=True)]
        saves = list(op.backward.saves)
        if not self._graph.traits.tensorflow_transport:  # the tokens as it sorted them, and not as they came
            saves = [*(at for at in saves if not of_data[at]), len(forward) - 2, len(forward) - 1]
        return Charge(forward, backward, 1, 1, saves)

    def _is_generated(self, tensor: int) -> bool:
        """Constants, masks of positions and random numbers, which a fused kernel makes as it goes."""
        graph = self._graph
        if graph.fusion == "compiler" and tensor in self._drawn:
            return False
        return tensor not in graph.from_data and tensor not in graph.from_weights

    def _fuses(self, index: int) -> bool:
        op = self._graph.ops[index]
        if index not in self._ops or (self._graph.fusion == "library" and prepares_weights(self._graph, op)):
            return False
        if any(index in found for found in self._repeats.values()):
            return False
        if self._graph.fusion == "compiler" and op.outputs[0] in self._drawn:
            return False
        has_own = op.rule.family in ("product", "whole") or any(word in op.type for word in _OWN_KERNELS)
        return self._is_generated(op.outputs[0]) or not has_own

    def _regions(self) -> list[list[int]]:
        graph, sets = self._graph, UnionFind[int]()
        members = [index for index in self._ops if self._fuses(index)]
        reducing = {graph.ops[i].layer for i in members if graph.ops[i].rule.family == "reduction"}
        random = {graph.ops[graph.producer[tensor]].layer for tensor in self._drawn}
        for index in members:
            op = graph.ops[index]
            for tensor in op.inputs:
                source = graph.producer.get(tensor, -1)
                readers = graph.consumers[tensor]
                if not self._fuses(source):
                    continue
                # What several kernels read is written out, and so is what a norm or attention's dropout starts from.
                shared = len({graph.ops[i].layer for i in readers}) > 1 or not all(map(self._fuses, readers))
                starts = op.layer in reducing or (op.layer in random and index in self._attending)
                # A library's kernel that masks the scores as it takes their softmax exists only for 16 bits.
                is_apart = op.type == "Softmax" and graph.fusion == "library" and not graph.half_dtype
                if not (shared or is_apart or (starts and graph.ops[source].layer != op.layer)):
                    sets.join(source, index)
        regions: dict[int, list[int]] = {}
        for index in members:
            regions.setdefault(sets.find(index), []).append(index)
        return list(regions.values())

    def _fuse(self, region: Sequence[int]) -> None:
        graph, inside = self._graph, set(region)
        ops = [graph.ops[index] for index in region]
        kept = [(i, position) for i in region for position in self.charges[i].saves]
        nonlinear = any(graph.ops[i].operands[position] in graph.from_weights for i, position in kept)
        working = [op for op in ops if op.rule.family != "view" and not self._is_generated(op.outputs[0])]
        rest = [op for op in working if not self._is_absorbed(op)]
        reduces = any(op.rule.family == "reduction" for op in rest)
        softmax = any(op.type == "Softmax" for op in rest)
        # A compiler's reduction is a kernel of its own. A norm's gradient needs one for its weights in any case.
        rereads = (reduces or softmax) and graph.fusion == "compiler"
        for index in region:
            self._free(index)
        if not working:
            return
        read: set[int] = set()
        for index, op in zip(region, ops, strict=True):
            charge = self.charges[index]
            for position, tensor in enumerate(op.operands):
                if self._is_generated(tensor) or tensor in read:
                    continue
                is_input, trains = position < len(op.inputs), tensor in graph.differentiated
                if (
                    graph.producer.get(tensor, -1) in inside
                    if is_input
                    else inside.issuperset(graph.consumers.get(tensor, [-1]))
                ):
                    continue
                read.add(tensor)
                part = self._part_read(op) if is_input and not position else 1.0
                saved = nonlinear and is_input != softmax and tensor in graph.from_data
                charge.forward[position] = part * (2 if rereads and is_input else 1) if rest else 0.0
                if trains and (nonlinear or self._scales(rest)):
                    charge.backward[position] = part * (1 + saved + (reduces or rereads))
                elif trains and not is_input and any(self._adds_weights(found) for found in working):
                    charge.backward[position] = 1.0  # a bias's gradient
                charge.saves += [position] * saved
        for index, position in kept:
            tensor = graph.ops[index].operands[position]
            is_mask = graph.tensors[tensor].dtype == "bool"
            if is_mask and any(self._drawn.intersection(op.inputs) for op in ops):  # dropout's
                self.charges[index].forward[position] = self.charges[index].backward[position] = 1.0
                self.charges[index].saves.append(position)
        if graph.fusion == "compiler":  # the passes are compiled apart, so all that a gradient reads is kept
            for index in region:
                self.charges[index].saves = [position for at, position in kept if at == index]
        anchor = self.charges[region[-1]]
        anchor.forward_kernels = bool(rest) * (1 + rereads)
        anchor.backward_kernels = any(any(self.charges[i].backward) for i in region) * (1 + 2 * reduces)

    def _part_read(self, op: Op) -> float:
        whole, taken = (elements(self._graph.tensors[t].shape) for t in (op.inputs[0], op.outputs[0]))
        return min(1.0, taken / max(whole, 1)) if op.rule.family == "lookup" else 1.0

    def _adds_weights(self, op: Op) -> bool:
        graph = self._graph
        weights = (tensor in graph.from_weights and tensor not in graph.from_data for tensor in op.inputs)
        return op.type in ("BiasAdd", "AddV2") and any(weights)

    def _is_absorbed(self, op: Op) -> bool:
        """Whether a neighbouring product would do the op's work for nothing, if the region held only such ops."""
        graph = self._graph
        if self._adds_weights(op) or (op.type == "Cast" and len(graph.tensors[op.outputs[0]].shape) < 2):
            return True
        by_scalar = op.type == "Mul" and any(not graph.tensors[tensor].shape for tensor in op.inputs)
        return graph.fusion == "library" and (op.type in _LAYOUT or by_scalar)

    @staticmethod
    def _scales(ops: Sequence[Op]) -> bool:
        """Whether a linear region's gradient is more than its incoming gradient passed on."""
        return any(op.backward and op.backward.kernels for op in ops)

    def _use_library(self) -> None:
        graph, readers = self._graph, dict[int, list[int]]()
        for index in self._ops:
            op = graph.ops[index]
            if prepares_weights(graph, op):
                self._free(index)
            elif "CrossEntropy" in op.type:  # in separate steps: maximum, difference, exponential, sum and quotient
                self.charges[index].forward = [4.0 * passes for passes in self.charges[index].forward]
                self.charges[index].forward_kernels = 10
            elif op.routing:
                self._fuse_router(op)
            elif op.rule.family == "product" and op.inputs[-1] not in graph.from_data and "Conv" not in op.type:
                readers.setdefault(self._viewed(op.inputs[0]), []).append(index)
        for siblings in readers.values():
            for index in siblings:
                charge = self.charges[index]
                charge.siblings = len(siblings)
                charge.forward_kernels /= len(siblings)
                charge.backward_kernels /= len(siblings)

    def _fuse_router(self, routed: Op) -> None:
        """A library does not choose experts by the graph's ops. The runtime's `routing_s` is what its own way takes."""
        graph, pending, seen = self._graph, choices_of(self._graph, routed), set()
        while pending:
            index = graph.producer.get(pending.pop(), -1)
            if index in self._ops and index not in seen and graph.ops[index].rule.family != "product":
                seen.add(index)
                pending += (tensor for tensor in graph.ops[index].inputs if tensor in graph.from_data)
        for index in seen:
            charge = self.charges[index]
            charge.forward_kernels = charge.backward_kernels = float(index == max(seen))

    def _fuse_loss(self, index: int) -> None:
        """One kernel reads the logits from before their cast to float32, and another turns them into their gradient."""
        graph = self._graph
        source = graph.producer.get(self._viewed(graph.ops[index].inputs[0]), index)
        first = source if source in self._ops and graph.ops[source].type == "Cast" else index
        for between in range(first - 1, index + 1):  # with the views around the cast
            if between in self._ops and graph.ops[between].rule.family == "view":
                self._free(between)
        self._free(index).forward_kernels = 1
        charge = self._free(first)
        charge.forward[0], charge.backward[0], charge.saves = 1.0, 2.0, [0]
        charge.forward_kernels = charge.backward_kernels = 1

    def _viewed(self, tensor: int) -> int:
        graph = self._graph
        while tensor in graph.producer and graph.ops[graph.producer[tensor]].rule.family == "view":
            tensor = graph.ops[graph.producer[tensor]].inputs[0]
        return tensor

    def _add_up_gradients(self) -> None:
        """A tensor with several readers gets the sum of their gradients."""
        graph = self._graph
        for index in self._ops:
            op, charge = graph.ops[index], self.charges[index]
            for position, tensor in enumerate(op.outputs, len(op.inputs)):
                if tensor not in graph.differentiated or tensor not in graph.from_data:
                    continue
                readers = [i for i in graph.consumers.get(tensor, ()) if graph.ops[i].backward]
                terms = len(readers)
                if graph.fusion != "none":
                    terms = len({graph.ops[i].layer for i in readers})
                if graph.fusion == "library" and all(graph.ops[i].rule.family in ("product", "view") for i in readers):
                    terms = 1
                if terms > 1:
                    charge.backward[position] += terms - 1 if graph.fusion == "compiler" else terms + 1
                    charge.backward_kernels += graph.fusion != "compiler"

    def _repeats_of_keys(self, attentions: Sequence[Attention]) -> dict[int, list[int]]:
        """The ops that repeat keys or values for grouped heads, by their result. A flash kernel needs none of them."""
        graph = self._graph
        read = (tensor for found in attentions for at in (found.scores, found.mix) for tensor in graph.ops[at].inputs)
        chains = {tensor: [at for at in rearranging_ops(graph, tensor) if at in self._ops] for tensor in read}
        return {tensor: ops for tensor, ops in chains.items() if any(graph.ops[at].type in _REPEATS for at in ops)}

    def _attend(self, attention: Attention) -> None:
        graph = self._graph
        if graph.flash_attention:
            for index in attention.between:
                self._free(index)
            for index in (attention.scores, attention.mix):
                op, charge = graph.ops[index], self._free(index)
                charge.flash = visible_share(graph, attention)
                charge.forward_kernels, charge.backward_kernels = 0.5, 1.5
                for position, tensor in enumerate(op.operands):
                    is_scores = (
                        position >= len(op.inputs)
                        if index == attention.scores
                        else graph.producer.get(tensor) in attention.between
                    )
                    charge.forward[position], charge.backward[position] = (0, 0) if is_scores else (1, 3)
                    if repeats := self._repeats.get(tensor) if position < len(op.inputs) else None:
                        for at in repeats:
                            self._free(at)
                        self.charges[next(at for at in repeats if graph.ops[at].type in _REPEATS)].saves = [0]
                    elif not is_scores and position < len(op.inputs):
                        charge.saves.append(position)
        for index in (attention.scores, *attention.between):
            self.charges[index].in_attention = True

    def _spread_launches(self) -> None:
        graph, sizes = self._graph, {}
        for index, charge in self.charges.items():
            op = graph.ops[index]
            traffic = sum(
                passes * graph.tensors[t].bytes for passes, t in zip(charge.forward, op.operands, strict=True)
            )
            flops = op.flops if op.rule.family == "product" else 0
            sizes[index] = (traffic + flops / _NOMINAL_FLOPS_PER_BYTE) * (op.outputs[0] in graph.from_data)
        total = sum(sizes.values())
        forward = sum(charge.forward_kernels for charge in self.charges.values())
        backward = sum(charge.backward_kernels for charge in self.charges.values())
        for index, charge in self.charges.items():
            part = sizes[index] / total if total else 1 / len(sizes)
            charge.forward_launches, charge.backward_launches = forward * part, backward * part
