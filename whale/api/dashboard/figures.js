// What the dashboard works out from a plan's document.

import { figure, money } from "./format.js";

const SAMPLES = 1e6;

export const TIME_PARTS = [
  { key: "compute_s", name: "Compute", colour: "compute" },
  { key: "communication_s", name: "Communication", colour: "communication" },
  { key: "bubble_s", name: "Bubble", colour: "bubble" },
];

export const MEMORY_PARTS = [
  { key: "weight_bytes", name: "Weights", colour: "weights" },
  { key: "gradient_bytes", name: "Gradients", colour: "gradients" },
  { key: "optimizer_bytes", name: "Optimizer", colour: "optimizer" },
  { key: "activation_bytes", name: "Activations", colour: "activations" },
  { key: "workspace_bytes", name: "Workspace", colour: "bubble" },
];

export const clusterSize = (cluster) => cluster.groups.reduce((sum, group) => sum + group.devices * group.count, 0);

export const microBatches = (plan) => Math.ceil(plan.batch_size / plan.micro_batch_samples);

/** Each node with its group and its first device. Devices are numbered node by node. */
export function nodesOf(cluster) {
  let first = 0;
  return cluster.groups.flatMap((group) =>
    Array.from({ length: group.count }, () => ({ group, first: (first += group.devices) - group.devices })),
  );
}

export const devicesOf = (node) => Array.from({ length: node.group.devices }, (_, index) => node.first + index);

/** What a million samples take of something used by the hour: money, or devices. */
export const perMillionSamples = (hourly, estimate) => (hourly * SAMPLES) / estimate.samples_per_s / 3600;

/** One unit for all: money where every price is known, and device-hours otherwise. */
export function costs(candidates) {
  const priced = candidates.every((candidate) => candidate.price !== null);
  return {
    priced,
    format: priced ? money : figure,
    name: priced ? "Cost of 1M samples" : "Device-hours for 1M samples",
    note: priced ? "Whole nodes, in the cluster's currency" : "A price_per_hour in the cluster turns this into money",
    values: candidates.map((one) => perMillionSamples(priced ? one.price : one.devices_used, one.estimate)),
  };
}

export const withPrice = (plan) => ({ ...plan, price: plan.price_per_hour ?? null });

/** How many meshes a plan has. Interleaved stages go round them, and so share devices. */
export const meshCount = (plan) => new Set(plan.stages.map((stage) => stage.devices[0])).size;

/** The plan, then its runners-up, baselines and frontier. One that repeats an earlier one is left out. */
export function candidatesOf(plan) {
  const all = [{ ...plan, name: "this plan" }, ...plan.runners_up, ...plan.baselines, ...(plan.frontier ?? [])];
  const same = (a, b) => a.strategy === b.strategy && a.estimate.step_time_s === b.estimate.step_time_s;
  return all.filter((one, index) => all.findIndex((other) => same(one, other)) === index).map(withPrice);
}

/** A layer's split as one phrase for each mesh axis of more than one device. Null: it follows its input. */
export function sharding(layer, mesh) {
  if (!layer.split) return null;
  const ways = new Map();
  layer.split.forEach((split, axis) => mesh[axis] > 1 && ways.set(split, (ways.get(split) ?? 1) * mesh[axis]));
  return [...ways].map(([split, devices]) => {
    if (split === "batch") return { kind: "batch", text: `batch ×${devices}` };
    if (split === "none") return { kind: "copy", text: `replicated ×${devices}` };
    return { kind: "weight", text: `${split.replace(/:(?=\d+$)/, " dim ")} ×${devices}` };
  });
}

export function notesOf(plan) {
  const notes = [...plan.notes];
  if (plan.whole_ops.length) {
    const more = plan.whole_ops.length > 5 ? ` and ${plan.whole_ops.length - 5} more` : "";
    notes.push(`These ops have no rule and stay whole: ${plan.whole_ops.slice(0, 5).join(", ")}${more}.`);
  }
  return notes;
}
