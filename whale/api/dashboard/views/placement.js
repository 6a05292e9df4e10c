// Where a plan puts its layers: a map of the cluster's devices, their groups, and one stage's layers with their splits.

import { remember } from "../address.js";
import { fill, h } from "../dom.js";
import { degree, devicesOf, isInterleaved, meshCount, meshNoun, nodesOf, sharding, stagesOf } from "../figures.js";
import { count, hardware, percent, plural, ranges, size } from "../format.js";
import { choice, meter, table } from "../widgets.js";

// Few enough to tell apart. They repeat along a deep pipeline, where neighbours still differ.
const STAGE_COLOURS = ["compute", "gradients", "communication", "optimizer"];
const stageColour = (stage) => ({ "--stage": `var(--${STAGE_COLOURS[stage % STAGE_COLOURS.length]})` });

export function placement(plan, firstStage) {
  const [turns, layers] = [h("div.turns"), h("div.layers")];
  const showStage = (stage) => fill(layers, layersOf(plan, stage));
  const chooseStage = (stage) => {
    showStage(Number(stage));
    remember({ stage });
  };
  const showMesh = (stage) => {
    const mesh = stage % meshCount(plan);
    list.querySelectorAll("input")[mesh].checked = true;
    for (const cell of map.querySelectorAll("[data-mesh]"))
      cell.classList.toggle("chosen", cell.dataset.mesh === `${mesh}`);
    const names = Object.fromEntries(stagesOf(plan, mesh).map((own) => [own, `Stage ${own}`]));
    fill(turns, isInterleaved(plan) && choice("turn", `Stages of group ${mesh}`, names, `${stage}`, chooseStage));
  };
  // A mesh has the number of its first stage.
  const chooseMesh = (mesh) => {
    showMesh(mesh);
    chooseStage(mesh);
  };
  const [map, list] = [deviceMap(plan), meshList(plan, chooseMesh)];
  const reveal = () =>
    (list.scrollTop = list.querySelector(":checked").parentElement.offsetTop - list.clientHeight / 2);
  map.addEventListener("click", ({ target }) => {
    if (!target.dataset.mesh) return;
    chooseMesh(Number(target.dataset.mesh));
    reveal();
  });
  const first = Object.hasOwn(plan.stages, firstStage) ? firstStage : 0;
  showMesh(first);
  showStage(first);
  // The list has no height until the page is shown.
  requestAnimationFrame(reveal);
  return [map, h("div.split.stages", list, h("div", turns, layers))];
}

function deviceMap(plan) {
  const meshes = plan.stages.slice(0, meshCount(plan));
  const meshOf = new Map(meshes.flatMap((stage, number) => stage.devices.map((device) => [device, number])));
  const noun = meshNoun(plan).toLowerCase();
  const nodes = nodesOf(plan.cluster);
  const cell = (device) => {
    const mesh = meshOf.get(device);
    if (mesh === undefined) return h("i", { title: `Device ${device}: unused` });
    return h("i", { title: `Device ${device}: ${noun} ${mesh}`, "data-mesh": mesh, style: stageColour(mesh) });
  };
  const group = (kind) => {
    const text = `${hardware(kind)}, ${size(kind.device.memory_bytes)} each`;
    const members = nodes
      .filter((node) => node.group === kind)
      .map((node) => h("span.node", devicesOf(node).map(cell)));
    const label = `${text}. The list of ${noun}s gives their devices.`;
    return [
      h("small.muted", text),
      h("div.nodes", { role: "img", "aria-label": label, style: { "--across": Math.min(4, kind.devices) } }, members),
    ];
  };
  return h(nodes.length > 32 ? "div.map.dense" : "div.map", plan.cluster.groups.map(group));
}

function meshList(plan, select) {
  const noun = meshNoun(plan);
  const row = (stage, number) => {
    const { peak_bytes: peak, capacity_bytes: capacity } = stage.estimate.memory;
    return h(
      "label",
      { style: stageColour(number) },
      h("input", { type: "radio", name: "stage", onchange: () => select(number) }),
      h("b", `${noun} ${number}`),
      h("span.muted", `${stage.devices.length > 1 ? "Devices" : "Device"} ${ranges(stage.devices)}`),
      h("span.number", { title: `Predicted peak, of ${size(capacity)}` }, size(peak)),
      meter(peak / capacity, peak > capacity ? "bad" : "muted"),
    );
  };
  const rows = plan.stages.slice(0, meshCount(plan)).map(row);
  return h("div.stage-list", { role: "radiogroup", "aria-label": `${noun}s` }, rows);
}

/** Layers that are split alike and differ only in their numbers share a row. Split weights come first. */
function foldLayers(stage) {
  const rows = new Map();
  for (const layer of stage.layers) {
    const splits = sharding(layer, stage);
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

/** What holds for the whole stage, and so shows in no layer's split. */
function divisionsOf(plan, stage) {
  const [cp, ep] = [degree(stage, "cp"), degree(stage, "ep")];
  return [
    cp > 1 && `Each sequence is also split over ${cp} devices, with ${plan.cp_mode} attention.`,
    ep > 1 && `The experts are dealt out over ${ep} devices, and tokens travel to them.`,
  ].filter(Boolean);
}

function layersOf(plan, number) {
  const stage = plan.stages[number];
  const ends = new Set([stage.layers[0], stage.layers.at(-1)].map((layer) => layer.name.split("#")[0]));
  const axes = stage.mesh.map((devices, axis) => (stage.axes ? `${stage.axes[axis]} ${devices}` : devices));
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
    h("h3", `Stage ${number}: ${plural(stage.layers.length, "layer")} on a mesh of ${axes.join(" × ")}`),
    h("p.muted", [...ends].join(" to ")),
    divisionsOf(plan, stage).map((line) => h("p", line)),
    (stage.shares ?? []).map(
      (weights, axis) => weights.length > 0 && h("p.muted", `Axis ${axis} splits unevenly: ${sharesOf(weights)}.`),
    ),
    table(`Layers of stage ${number}`, columns, foldLayers(stage)),
  ];
}
