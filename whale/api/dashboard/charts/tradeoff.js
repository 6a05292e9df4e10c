// Step time against cost, for a plan and its alternatives.

import { count, figure, seconds, size, strategy } from "../format.js";
import { chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";

const KINDS = [
  { name: "This plan", colour: "compute" },
  { name: "Alternative", colour: "muted" },
];

/** Points carry their row's number in the table beside them: names would overlap. */
export function tradeoffChart(candidates, cost) {
  const times = candidates.map((candidate) => candidate.estimate.step_time_s);
  // One device can be a hundred times slower than the plan, which would press the rest against the axis.
  const logarithmic = Math.max(...times) > 10 * Math.min(...times);
  const describe = ({ dataIndex }) => {
    const { name, estimate, devices_used: devices, strategy: text } = candidates[dataIndex];
    return [
      `${name}: ${strategy(text)}`,
      ["Predicted step", seconds(estimate.step_time_s)],
      [cost.name, cost.format(candidates[dataIndex].cost)],
      ["Devices", count(devices)],
      ["Peak memory", size(estimate.peak_memory_bytes) + (estimate.fits ? "" : " (no fit)")],
    ];
  };
  const point = (candidate, index) => ({
    value: [times[index], candidate.cost],
    symbolSize: index ? 20 : 26,
    itemStyle: { color: colour(KINDS[Math.min(index, 1)].colour), opacity: 1 },
  });
  const fitted = { scale: true, splitNumber: 4 };
  const options = () => ({
    grid: grid({ right: 24, top: 16 }),
    tooltip: tooltip("item", describe),
    xAxis: valueAxis((value) => (value ? seconds(value) : "0"), {
      type: logarithmic ? "log" : "value",
      name: `Predicted step time${logarithmic ? " (logarithmic)" : ""}`,
      nameGap: 28,
      ...fitted,
    }),
    yAxis: valueAxis(figure, { name: cost.name, nameGap: 40, ...fitted }),
    series: {
      type: "scatter",
      itemStyle: { borderColor: colour("surface"), borderWidth: 1.5 },
      label: {
        show: true,
        color: colour("surface"),
        fontWeight: 600,
        formatter: (one) => `${candidates[one.dataIndex].number}`,
      },
      data: candidates.map(point),
    },
  });
  return [legend(KINDS), chart("Predicted step time against cost, for the candidates in the table", 320, options)];
}
