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

/** The hourly price of the nodes that a plan touches, each paid in full. Null where one has no price. */
export function planPrice(plan) {
  const used = new Set(plan.stages.flatMap((stage) => stage.devices));
  return priceOf(nodesOf(plan.cluster).filter((node) => devicesOf(node).some((device) => used.has(device))));
}

/** An alternative says how many devices it uses but not which, so part of a mixed cluster has no known price. */
export function alternativePrice(cluster, devices) {
  if (cluster.groups.length > 1 && devices < clusterSize(cluster)) return null;
  return priceOf(nodesOf(cluster).filter((node) => node.first < devices));
}

function priceOf(nodes) {
  const prices = nodes.map((node) => node.group.price_per_hour);
  return prices.every(Number.isFinite) ? prices.reduce((sum, price) => sum + price, 0) : null;
}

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

export const withPrice = (plan) => ({ ...plan, price: planPrice(plan) });

/** The plan, then its runners-up and baselines. A baseline that is the plan itself is left out. */
export function candidatesOf(plan) {
  const others = [...plan.runners_up, ...plan.baselines]
    .filter((other) => other.strategy !== plan.strategy || other.estimate.step_time_s !== plan.estimate.step_time_s)
    .map((other) => ({ ...other, price: alternativePrice(plan.cluster, other.devices_used) }));
  return [{ ...withPrice(plan), name: "this plan" }, ...others];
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
