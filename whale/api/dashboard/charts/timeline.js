// The simulated step: one row for each group of devices, zoomable down to single micro-batches.

import { h } from "../dom.js";
import { meshCount, meshNoun } from "../figures.js";
import { plural, seconds } from "../format.js";
import { categoryAxis, chart, colour, echarts, legend, tooltip, valueAxis } from "./chart.js";

const KINDS = [
  { kind: "forward", name: "Forward", colour: "forward" },
  { kind: "backward", name: "Backward", colour: "backward" },
  { kind: "weights", name: "Weights' gradients", colour: "weights-pass" },
  { kind: "reduce", name: "Reduce", colour: "communication" },
  { kind: "update", name: "Update", colour: "update" },
];

// A large plan has 100,000 events. An element for each would freeze the page, so a row's events share one path.
echarts.graphic.registerShape(
  "spans",
  echarts.graphic.extendShape({
    buildPath(path, { spans, y, height }) {
      // A gap parts neighbours, where they are wide enough to lose it.
      for (const { x, width } of spans) path.rect(x, y, width > 5 ? width - 1 : width, height);
    },
  }),
);

/** `leftOut` is the middle of a long step, which has no events. */
export function timelineChart(plan, leftOut) {
  const step = plan.estimate.step_time_s;
  const [meshes, noun] = [meshCount(plan), meshNoun(plan)];
  const middle = leftOut && { kind: "left out", name: leftOut.name, colour: "both-passes" };
  const kinds = middle ? [...KINDS, middle] : KINDS;
  const rows = rowsOf(plan, meshes, kinds, leftOut?.spans_s ?? []);
  const pointer = { x: 0 };
  const describe = ({ dataIndex }) => {
    const { kind, events } = rows[dataIndex];
    const time = element.instance.convertFromPixel({ xAxisIndex: 0 }, pointer.x);
    const [, microBatch, start, end, stage] = events.find((event) => event[3] >= time) ?? events.at(-1);
    const title = microBatch === null ? kind.name : `${kind.name} of micro-batch ${microBatch}`;
    return [
      title,
      ...(stage === null ? [] : [["Stage", `${stage}`]]),
      ["Starts at", seconds(start, 5)],
      ["Takes", seconds(end - start)],
    ];
  };
  const options = () => {
    const colours = Object.fromEntries(kinds.map((kind) => [kind.kind, colour(kind.colour)]));
    return {
      grid: { left: 68, right: 24, top: 4, bottom: 58 },
      tooltip: tooltip("item", describe),
      xAxis: valueAxis((value) => (value ? seconds(value, 5) : "0"), { min: 0, max: step }, { showMaxLabel: false }),
      yAxis: categoryAxis(
        Array.from({ length: meshes }, (_, mesh) => `${noun} ${mesh}`),
        { inverse: true },
      ),
      dataZoom: [slider()],
      series: {
        type: "custom",
        clip: true,
        encode: { x: [1, 2], y: 0 },
        data: rows.map((row) => [row.mesh, 0, step]),
        renderItem: ({ dataIndex, coordSys }, api) => drawRow(rows[dataIndex], coordSys, api, colours),
      },
    };
  };
  const label = `Simulated step of ${seconds(step)}: ${plural(plan.timeline.flat().length, "event")}`;
  const element = chart(label, 62 + Math.min(meshes * 40, Math.max(320, meshes * 18), 900), options);
  element.addEventListener("pointermove", (event) => (pointer.x = event.offsetX));
  const shown = kinds.filter((kind) => rows.some((row) => row.kind === kind));
  return [h("div.toolbar", legend(shown), zoomButtons(element)), element];
}

/** Each mesh's events of each kind, in order of time, with their stage as a last field. */
function rowsOf(plan, meshes, kinds, middles) {
  const events = Array.from({ length: meshes }, () => []);
  plan.timeline.forEach((own, stage) => own.forEach((event) => events[stage % meshes].push([...event, stage])));
  middles.forEach(([start, end], mesh) => {
    const outside = events[mesh].filter((event) => event[2] < start || event[2] >= end);
    events[mesh] = [...outside, ["left out", null, start, end, null]];
  });
  const rows = events.flatMap((own, mesh) => {
    own.sort((a, b) => a[2] - b[2]);
    return kinds.map((kind) => ({ mesh, kind, events: own.filter((event) => event[0] === kind.kind) }));
  });
  return rows.filter((row) => row.events.length);
}

function drawRow({ mesh, kind, events }, area, api, colours) {
  const [origin, middle] = api.coord([0, mesh]);
  const scale = api.coord([1, mesh])[0] - origin;
  const height = api.size([0, 1])[1] * 0.8;
  const spans = [];
  for (const [, microBatch, start, end] of events) {
    const x = Math.max(origin + start * scale, area.x);
    const width = Math.min(origin + end * scale, area.x + area.width) - x;
    if (width > 0) spans.push({ x, width, microBatch });
  }
  const numbers = spans
    .filter(({ width, microBatch }) => microBatch !== null && height >= 10 && width > 8 + 7 * `${microBatch}`.length)
    .map(({ x, width, microBatch }) => ({
      type: "text",
      silent: true,
      style: {
        ...{ x: x + width / 2, y: middle + 0.5, text: `${microBatch}`, align: "center", verticalAlign: "middle" },
        ...{ fontSize: 10, fill: kind.kind === "forward" ? "#0b1b33" : "#fff" },
      },
    }));
  const bars = { type: "spans", shape: { spans, y: middle - height / 2, height }, style: { fill: colours[kind.kind] } };
  return { type: "group", $mergeChildren: false, emphasisDisabled: true, children: [bars, ...numbers] };
}

function slider() {
  return {
    type: "slider",
    filterMode: "none",
    height: 18,
    bottom: 8,
    showDetail: false,
    showDataShadow: false,
    brushSelect: false,
    borderColor: colour("edge"),
    fillerColor: colour("accent-wash"),
    handleStyle: { color: colour("surface"), borderColor: colour("accent") },
  };
}

/** The slider needs a pointer; these do the same from the keyboard. */
function zoomButtons(element) {
  const shown = h("output.muted");
  const zoomWindow = () => element.instance.getOption().dataZoom[0];
  const move = (factor, shift) => () => {
    const { start, end } = zoomWindow();
    const width = Math.min(100, Math.max(0.01, (end - start) * factor));
    const from = Math.min(100 - width, Math.max(0, start + shift * width));
    element.instance.dispatchAction({ type: "dataZoom", start: from, end: from + width });
  };
  element.addEventListener("ready", () =>
    element.instance.on("datazoom", () => {
      const { startValue, endValue } = zoomWindow();
      shown.textContent = `${seconds(startValue, 4)} to ${seconds(endValue, 4)}`;
    }),
  );
  const actions = [
    ["Zoom in", move(1 / 3, 0)],
    ["Zoom out", move(3, 0)],
    ["Earlier", move(1, -0.5)],
    ["Later", move(1, 0.5)],
    ["Whole step", move(Infinity, 0)],
  ];
  return h(
    "div.actions",
    shown,
    actions.map(([name, onclick]) => h("button.small", { onclick }, name)),
  );
}
