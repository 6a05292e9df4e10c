// Line up plans field by field, and find which fields differ and which plan is best in each.

import { costs, MEMORY_PARTS, microBatches, perMillionSamples, TIME_PARTS, withPrice } from "./figures.js";
import { amount, count, figure, hardware, money, parameters, seconds, size, strategy } from "./format.js";

const LOWEST = Math.min;
const HIGHEST = Math.max;

/** Plans for different models do different work, so no figure of one is better than another's. */
export const sameModel = (plans) =>
  plans.every((plan) => plan.model.fingerprint === plans[0].model.fingerprint && plan.seq_len === plans[0].seq_len);

export const sameBatch = (plans) => plans.every((plan) => plan.batch_size === plans[0].batch_size);

const eachGroup = (say) => (plan) => plan.cluster.groups.map(say).join(", ");

function meshes(plan) {
  const shapes = [...new Set(plan.stages.map((stage) => stage.mesh.join(" × ")))];
  return shapes.length > 4 ? `${shapes.slice(0, 4).join(", ")}, …` : shapes.join(", ");
}

/** Each is [name, value(plan, index), format, best], and only a number has the last two. */
function fields(plans) {
  const cost = costs(plans.map(withPrice));
  const perSample = (best) => sameModel(plans) && best;
  const perStep = sameBatch(plans) && perSample(LOWEST);
  const deviceHours = (plan) => perMillionSamples(plan.devices_used, plan.estimate);
  return [
    ["Step time", (plan) => plan.estimate.step_time_s, seconds, perStep],
    ["Samples a second", (plan) => plan.estimate.samples_per_s, figure, perSample(HIGHEST)],
    ...(cost.priced ? [[cost.name, (_, index) => cost.values[index], money, perSample(LOWEST)]] : []),
    ["Device-hours for 1M samples", deviceHours, figure, perSample(LOWEST)],
    ["Peak memory", (plan) => plan.estimate.peak_memory_bytes, size, perSample(LOWEST)],
    ["Fits in memory", (plan) => (plan.estimate.fits ? "Yes" : "No")],
    // Less compute is no merit: the stage that it is counted on may only be waiting more.
    ...TIME_PARTS.map(({ name, key }) => [name, (plan) => plan.estimate[key], seconds, key !== "compute_s" && perStep]),
    ["Model", (plan) => plan.model.name],
    ["Parameters", (plan) => parameters(plan.model.parameters)],
    ["Profile", (plan) => plan.model.profile],
    ["Cluster", (plan) => plan.cluster.name],
    ["Nodes", eachGroup(hardware)],
    ["Link in a node", eachGroup((group) => amount(group.link.bytes_per_s, "B/s"))],
    ["Network of a node", eachGroup((group) => amount(group.network.bytes_per_s * 8, "bit/s"))],
    ["Devices used", (plan) => count(plan.devices_used)],
    ["Global batch size", (plan) => count(plan.batch_size)],
    ["Sequence length", (plan) => (plan.seq_len ? count(plan.seq_len) : "None")],
    ["Runtime", (plan) => plan.runtime ?? "Unknown"],
    ["Precision", (plan) => plan.precision ?? "Unknown"],
    ["Attention", (plan) => plan.attention],
    ["Strategy", (plan) => strategy(plan.strategy)],
    ["Stages", (plan) => count(plan.stages.length)],
    ["Mesh of a stage", meshes],
    ["Micro-batches", (plan) => count(microBatches(plan))],
    ["Schedule", (plan) => plan.schedule],
    ["Recompute", (plan) => plan.recompute],
    ["Same weights as one device", (plan) => (plan.exact ? "Yes" : "No")],
    ...MEMORY_PARTS.map(({ name, key }) => [`${name} at the peak`, (plan) => plan.estimate.memory[key], size]),
    ["Capacity of a device", (plan) => plan.estimate.memory.capacity_bytes, size],
  ];
}

/** Rows of {name, differs, cells}, with a cell {value, text, numeric, fits, best} for each plan. */
export function compare(plans) {
  return fields(plans).map(([name, read, format, pick]) => {
    const values = plans.map(read);
    // Values count as equal when they read the same: a marked winner between "181 ms" and "181 ms" would puzzle.
    const texts = values.map((value) => (format ? format(value) : value));
    const differs = new Set(texts).size > 1;
    // A plan that does not fit cannot run, so it wins nothing.
    const running = values.filter((_, index) => plans[index].estimate.fits);
    const best = differs && pick && running.length > 0 && format(pick(...running));
    const cells = texts.map((text, index) => ({
      value: values[index],
      text,
      numeric: Boolean(format),
      fits: plans[index].estimate.fits,
      best: text === best && plans[index].estimate.fits,
    }));
    return { name, differs, cells };
  });
}
