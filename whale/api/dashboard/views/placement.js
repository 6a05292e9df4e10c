// Where a plan puts its layers: a map of the cluster's devices, the stages, and one stage's layers with their splits.

import { remember } from "../address.js";
import { fill, h } from "../dom.js";
import { devicesOf, meshCount, nodesOf, sharding } from "../figures.js";
import { count, hardware, percent, plural, ranges, size } from "../format.js";
import { meter, table } from "../widgets.js";

// Few enough to tell apart. They repeat along a deep pipeline, where neighbours still differ.
const STAGE_COLOURS = ["compute", "gradients", "communication", "optimizer"];
const stageColour = (stage) => ({ "--stage": `var(--${STAGE_COLOURS[stage % STAGE_COLOURS.length]})` });

export function placement(plan, firstStage) {
  const detail = h("div.layers");
  const select = (stage) => {
    list.querySelectorAll("input")[stage].checked = true;
    for (const cell of map.querySelectorAll("[data-stage]"))
      cell.classList.toggle("chosen", cell.dataset.stage === `${stage % meshCount(plan)}`);
    fill(detail, layersOf(plan, stage));
  };
  const map = deviceMap(plan);
  const choose = (stage) => {
    select(stage);
    remember({ stage });
  };
  const list = stageList(plan, choose);
  const reveal = () =>
    (list.scrollTop = list.querySelector(":checked").parentElement.offsetTop - list.clientHeight / 2);
  map.addEventListener("click", ({ target }) => {
    if (!target.dataset.stage) return;
    choose(Number(target.dataset.stage));
    reveal();
  });
  select(Object.hasOwn(plan.stages, firstStage) ? firstStage : 0);
  // The list has no height until the page is shown.
  requestAnimationFrame(reveal);
  return [map, h("div.split.stages", list, detail)];
}

function deviceMap(plan) {
  const meshes = plan.stages.slice(0, meshCount(plan));
  const stageOf = new Map(meshes.flatMap((stage, number) => stage.devices.map((device) => [device, number])));
  const later = plan.stages.length > meshes.length ? `, and then one in every ${meshes.length}` : "";
  const nodes = nodesOf(plan.cluster);
  const cell = (device) => {
    const stage = stageOf.get(device);
    if (stage === undefined) return h("i", { title: `Device ${device}: unused` });
    return h("i", { title: `Device ${device}: stage ${stage}${later}`, "data-stage": stage, style: stageColour(stage) });
  };
  const group = (kind) => {
    const text = `${hardware(kind)}, ${size(kind.device.memory_bytes)} each`;
    const members = nodes
      .filter((node) => node.group === kind)
      .map((node) => h("span.node", devicesOf(node).map(cell)));
    const label = `${text}. The list of stages gives their devices.`;
    return [
      h("small.muted", text),
      h("div.nodes", { role: "img", "aria-label": label, style: { "--across": Math.min(4, kind.devices) } }, members),
    ];
  };
  return h(nodes.length > 32 ? "div.map.dense" : "div.map", plan.cluster.groups.map(group));
}

function stageList(plan, select) {
  const row = (stage, number) => {
    const { peak_bytes: peak, capacity_bytes: capacity } = stage.estimate.memory;
    return h(
      "label",
      { style: stageColour(number % meshCount(plan)) },
      h("input", { type: "radio", name: "stage", onchange: () => select(number) }),
      h("b", `Stage ${number}`),
      h("span.muted", `${stage.devices.length > 1 ? "Devices" : "Device"} ${ranges(stage.devices)}`),
      h("span.number", { title: `Predicted peak, of ${size(capacity)}` }, size(peak)),
      meter(peak / capacity, peak > capacity ? "bad" : "muted"),
    );
  };
  return h("div.stage-list", { role: "radiogroup", "aria-label": "Stages" }, plan.stages.map(row));
}

/** Layers that are split alike and differ only in their numbers share a row. Split weights come first. */
function foldLayers({ layers, mesh }) {
  const rows = new Map();
  for (const layer of layers) {
    const splits = sharding(layer, mesh);
    const pattern = layer.name.replace(/\d+/g, "*");
    const key = JSON.stringify([pattern, splits]);
    if (!rows.has(key)) rows.set(key, { pattern, splits, names: [] });
    rows.get(key).names.push(layer.name);
  }
  const rank = ({ splits }) => (!splits ? 2 : splits.some((split) => split.kind === "weight") ? 0 : 1);
  return [...rows.values()].sort((a, b) => rank(a) - rank(b));
}

function sharesOf(weights) {
  const total = weights.reduce((sum, weight) => sum + weight, 0);
  const holders = (weight) => plural(weights.filter((other) => other === weight).length, "position");
  return [...new Set(weights)].map((weight) => `${percent(weight / total)} each for ${holders(weight)}`).join(", ");
}

function layersOf(plan, number) {
  const stage = plan.stages[number];
  const ends = new Set([stage.layers[0], stage.layers.at(-1)].map((layer) => layer.name.split("#")[0]));
  const name = ({ names, pattern }) =>
    names.length === 1
      ? h("code", names[0])
      : h("details", h("summary", h("code", pattern)), h("small", names.join(", ")));
  const split = ({ splits }) => {
    if (!splits) return h("span.muted", "As its input");
    return splits.length
      ? h(
          "div.tags",
          splits.map(({ kind, text }) => h(`span.badge.${kind}`, text)),
        )
      : "Whole";
  };
  const columns = [
    ["Layer", name],
    ["Count>", (row) => count(row.names.length)],
    ["Split over the mesh", split],
  ];
  return [
    h("h3", `Stage ${number}: ${plural(stage.layers.length, "layer")} on a mesh of ${stage.mesh.join(" × ")}`),
    h("p.muted", [...ends].join(" to ")),
    (stage.shares ?? []).map(
      (weights, axis) => weights.length > 0 && h("p.muted", `Axis ${axis} splits unevenly: ${sharesOf(weights)}.`),
    ),
    table(`Layers of stage ${number}`, columns, foldLayers(stage)),
  ];
}
