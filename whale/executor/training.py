"""From a plan to a trainer."""

from __future__ import annotations

import keras

from whale.executor.devices import device_names
from whale.executor.network import Network
from whale.executor.trainer import Trainer
from whale.ir.binding import bind
from whale.ir.graph import Graph
from whale.ir.plan import Plan
from whale.ir.program import Assignment
from whale.ir.structure import Structure


def devices_for(plan: Plan) -> dict[int, str]:
    return device_names(plan.cluster, [device for stage in plan.stages for device in stage.devices], Network.current)


def make_trainer(model: keras.Model, plan: Plan) -> Trainer:
    def bound(graph: Graph) -> tuple[Structure, Assignment]:
        structure = Structure(graph.with_local_statistics() if plan.local_batch_norm else graph)
        return structure, bind(plan, structure)

    return Trainer(model, bound, devices_for(plan), xla=plan.runtime == "xla")
