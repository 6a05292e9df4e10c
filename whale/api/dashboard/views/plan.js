// One plan: its figures, its alternatives, where its layers go, its timeline, how to start it and what it assumes.

import { address } from "../address.js";
import { get, path } from "../api.js";
import { memoryChart, memoryLegend } from "../charts/memory.js";
import { stepTimeChart } from "../charts/step-time.js";
import { timelineChart } from "../charts/timeline.js";
import { h } from "../dom.js";
import { clusterSize, isInterleaved, meshCount, meshNoun, microBatches } from "../figures.js";
import {
  count,
  figure,
  money,
  parameters,
  percent,
  plural,
  seconds,
  settings,
  size,
  span,
  strategy,
  tenths,
} from "../format.js";
import {
  bullets,
  card,
  cardActions,
  copyButton,
  deleteButton,
  downloadButton,
  heading,
  notes,
  notice,
  renameButton,
  stat,
} from "../widgets.js";
import { launchCard } from "./launch.js";
import { costName, optionsCard } from "./options.js";
import { placement } from "./placement.js";

export async function planView({ id, query, signal }) {
  const route = path`plans/${id}`;
  const summary = await get(`${route}/summary`, signal);
  const parts = ["", "/overview", "/launch"].map((part) => get(route + part, signal));
  const [plan, overview, launch] = await Promise.all(parts);
  const { options } = overview;
  const trace = downloadButton("Download trace", `${route}/trace`, `trace-${id}.json`);
  const memory = [memoryLegend(), memoryChart(plan, 240)];
  return [
    top(plan, summary, route),
    overview.lack_of_memory && notice("bad", `This plan does not fit: ${overview.lack_of_memory}`),
    stats(plan, options),
    plan.bottleneck && h("p.muted", h("b", "Bottleneck. "), plan.bottleneck),
    options.plan.totals.checkpoints && failures(options.plan.totals.checkpoints),
    notes(overview.notes),
    optionsCard(id, options),
    card("Layers on devices", layoutOf(plan), placement(plan, Number(query.get("stage")))),
    card("Simulated step", scheduleOf(plan), cardActions(trace), timelineChart(plan, overview.left_out)),
    h(
      "div.split",
      card("Predicted step time", "On the busiest devices, beside the nearest alternatives", stepTimes(options)),
      card("Predicted memory", `Each ${meshNoun(plan).toLowerCase()}'s fullest device`, memory),
    ),
    launchCard(id, launch, signal),
    card("Assumptions", "", bullets([...overview.assumptions, ...searchOf(plan)])),
  ];
}

function top(plan, { label, model_label: modelLabel }, route) {
  const what = `${modelLabel ?? plan.model.name} on ${plan.cluster.name}`;
  const shown = strategy(plan.strategy);
  const copy = copyButton("button.chip", "Copy strategy", () => plan.strategy, "Strategy copied.");
  const details = h("span.details", label && `${what} · `, `${settings(plan)} · `, h("span.id", plan.id));
  return heading(
    label ?? what,
    [h("b.strategy", shown), " ", copy, details],
    h("a.button.primary", { href: address("/new", { from: plan.id }) }, "Change and compare"),
    h("a.button", { href: address("/plans", { picked: plan.id }) }, "Compare with…"),
    renameButton(route, label),
    deleteButton("Delete plan", "Delete this plan?", route, "/plans"),
  );
}

const range = (ends, format) => ends && `Expect ${ends.map((end) => format(end)).join(" to ")}`;

/** Each on a line of its own. */
const lines = (...texts) => texts.filter(Boolean).map((text) => h("span", text));

function stats(plan, options) {
  const { estimate, model } = plan;
  const { peak_bytes: peak, capacity_bytes: capacity } = estimate.memory;
  const batch = `Batch ${count(plan.batch_size)}${plan.seq_len ? `, length ${count(plan.seq_len)}` : ""}`;
  const fullness = `At its peak, ${percent(peak / capacity)} of ${size(capacity)}`;
  const isSparse = (model.active_parameters ?? model.parameters) < model.parameters;
  const layers = h("a", { href: address(`/models/${model.profile}`) }, "Heaviest layers");
  return h(
    "dl.stats",
    stat(
      "Predicted step time",
      seconds(estimate.step_time_s),
      lines(batch, range(estimate.step_time_range_s, seconds)),
    ),
    throughput(estimate),
    stat("Predicted memory", size(peak), lines(fullness, range(estimate.peak_memory_range_bytes, size))),
    estimate.mfu > 0 &&
      stat("Predicted MFU", tenths(estimate.mfu), lines("Of the 16-bit peak", range(estimate.mfu_range, tenths))),
    totals(options),
    stat("Devices", count(plan.devices_used), `Of ${count(clusterSize(plan.cluster))}, in ${meshesOf(plan)}`),
    stat(
      "Parameters",
      parameters(model.parameters),
      lines(isSparse && `${parameters(model.active_parameters)} active for a token`, layers),
    ),
  );
}

function throughput({ samples_per_s: samples, tokens_per_s: tokens, tokens_per_s_range: ends }) {
  if (!tokens) return stat("Predicted samples a second", figure(samples));
  return stat(
    "Predicted tokens a second",
    figure(tokens),
    lines(`${figure(samples)} samples a second`, range(ends, figure)),
  );
}

function totals(options) {
  const { totals: whole, cost } = options.plan;
  const amount = `For ${plural(whole.steps, "step")}${whole.tokens ? `, ${parameters(whole.tokens)} tokens` : ""}`;
  const hours = options.is_priced ? `For ${figure(whole.gpu_hours)} device-hours` : amount;
  const costs = range(whole.cost_range ?? whole.gpu_hours_range, figure);
  return [
    stat("Predicted time", span(whole.time_s), lines(amount, range(whole.time_range_s, span))),
    stat(`Predicted ${costName(options).toLowerCase()}`, money(cost), lines(hours, costs)),
  ];
}

function failures({ interval_steps: steps, interval_s: interval, failures: expected, added_s: added }) {
  const advice = `Write a checkpoint every ${plural(steps, "step")} (${span(interval)}).`;
  const text = `Expect ${figure(expected)}. ${advice} The totals include the ${span(added)} that both add.`;
  return h("p.muted", h("b", "Failures. "), text);
}

const meshesOf = (plan) => plural(meshCount(plan), meshNoun(plan).toLowerCase());

function layoutOf(plan) {
  if (!isInterleaved(plan)) return "Choose a stage to see how its layers are split";
  const each = plan.stages.length / meshCount(plan);
  return `${meshesOf(plan)} of devices each run ${each} of the ${count(plan.stages.length)} stages, in turn`;
}

function scheduleOf(plan) {
  const batches = plural(microBatches(plan), "micro-batch", "micro-batches");
  const schedule = plan.stages.length > 1 ? `, ${plan.schedule} schedule` : "";
  const recompute = plan.recompute !== "none" ? `, with ${plan.recompute} recomputation` : "";
  return `${batches} of ${plural(plan.micro_batch_samples, "sample")}${schedule}${recompute}. Gaps are idle time.`;
}

/** One that does not fit, or that has far fewer devices, can be a thousand times slower, and would flatten the rest. */
function stepTimes({ plan, choices, baselines }) {
  const isNear = ({ estimate }) => estimate.fits && estimate.step_time_s < 20 * plan.estimate.step_time_s;
  const others = [...choices, ...baselines].filter((option) => option.name !== plan.name && isNear(option));
  return stepTimeChart([plan, ...others], 240);
}

function searchOf({ search }) {
  return search.gap === null ? [] : [`Priced ${plural(search.candidates, "candidate")} in ${seconds(search.seconds)}.`];
}
