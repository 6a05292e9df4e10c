// The memory of each mesh's fullest device, against that device's capacity.

import { MEMORY_PARTS, meshCount, meshNoun } from "../figures.js";
import { figure, percent, plural, size, sizeUnit } from "../format.js";
import { categoryAxis, chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";

const memoriesOf = (plan) => plan.stages.slice(0, meshCount(plan)).map((stage) => stage.estimate.memory);

export const memoryLegend = () => legend([...MEMORY_PARTS, { name: "Capacity", colour: "bad", line: true }]);

/** The charts of the plans in `beside` get the same scale as this one. */
export function memoryChart(plan, height, beside = [plan]) {
  const [memories, noun] = [memoriesOf(plan), meshNoun(plan)];
  const most = Math.max(...beside.flatMap(memoriesOf).map((one) => Math.max(one.peak_bytes, one.capacity_bytes)));
  const unit = sizeUnit(most);
  // Memories come in powers of two, so ticks that do too land on the capacity.
  const interval = 2 ** Math.ceil(Math.log2(most / unit.scale / 5));
  const describe = ({ dataIndex }) => {
    const memory = memories[dataIndex];
    return [
      `${noun} ${dataIndex}`,
      ...MEMORY_PARTS.map(({ name, key }) => [name, size(memory[key])]),
      ["Predicted peak", `${size(memory.peak_bytes)} (${percent(memory.peak_bytes / memory.capacity_bytes)})`],
      ["Capacity", size(memory.capacity_bytes)],
    ];
  };
  const options = () => ({
    grid: grid({ right: 4 }),
    tooltip: tooltip("axis", describe),
    xAxis: categoryAxis(memories.map((_, stage) => (memories.length > 2 ? `${stage}` : `${noun} ${stage}`))),
    yAxis: valueAxis((value) => (value ? `${figure(value)} ${unit.name}` : "0"), {
      interval,
      max: Math.ceil(most / unit.scale / interval) * interval,
    }),
    series: [
      ...MEMORY_PARTS.map((part) => ({
        type: "bar",
        stack: "memory",
        barMaxWidth: 44,
        barCategoryGap: "22%",
        color: colour(part.colour),
        data: memories.map((memory) => memory[part.key] / unit.scale),
      })),
      capacitySeries(memories.map((memory) => memory.capacity_bytes / unit.scale)),
    ],
  });
  const { peak_bytes: peak, capacity_bytes: capacity } = plan.estimate.memory;
  const meshes = plural(memories.length, noun.toLowerCase());
  const label = `Predicted memory of ${meshes}: at most ${size(peak)} of ${size(capacity)}`;
  return chart(label, height, options);
}

/** A line for each run of stages with one capacity, as a mixed cluster has several. */
function capacitySeries(capacities) {
  const style = { stroke: colour("bad"), lineWidth: 1.5, lineDash: [5, 3] };
  return {
    type: "custom",
    z: 5,
    silent: true,
    data: capacities.map((capacity, stage) => [stage, capacity]),
    renderItem({ dataIndex: stage }, api) {
      const capacity = capacities[stage];
      if (capacities[stage - 1] === capacity) return null;
      let end = stage + 1;
      while (capacities[end] === capacity) end += 1;
      const [x, y] = api.coord([stage, capacity]);
      const [band] = api.size([1, 0]);
      return { type: "line", style, shape: { x1: x - band / 2, x2: x + band * (end - stage - 0.5), y1: y, y2: y } };
    },
  };
}
