// The time and the cost of the whole training, for a plan and its alternatives, against the deadline and the budget.

import { count, figure, money, size, span, strategy, timeUnit } from "../format.js";
import { chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";
import { labelSeries } from "./labels.js";

const KINDS = {
  plan: { name: "This plan", colour: "compute" },
  other: { name: "Alternative", colour: "muted" },
  missing: { name: "Misses a limit", colour: "bad" },
};
const NAMES_FROM_PIXELS = 560;

/** One option can be a hundred times slower than the plan, which would press the rest against the axis. */
function axisFor(values, name, formatter) {
  const isLogarithmic = Math.min(...values) > 0 && Math.max(...values) > 20 * Math.min(...values);
  const scale = isLogarithmic ? { type: "log", name: `${name} (logarithmic)` } : { name, boundaryGap: [0, "8%"] };
  return valueAxis(formatter, { splitNumber: 4, nameGap: 28, ...scale });
}

/** `options` is the overview's. A point's number is its row in the table of `choices`. */
export function tradeoffChart({ plan, choices, frontier, deadline_s: deadline, budget, steps }, costName) {
  const unit = timeUnit(Math.max(deadline ?? 0, ...choices.map((choice) => choice.totals.time_s)));
  const place = (option) => [option.totals.time_s / unit.scale, option.cost];
  const points = choices.map(place);
  const kindOf = (option) => KINDS[option.misses.length ? "missing" : option.name === plan.name ? "plan" : "other"];
  const limits = [
    deadline && { name: `Deadline: ${span(deadline)}`, colour: "bad", at: { xAxis: deadline / unit.scale } },
    budget && { name: `Budget: ${money(budget)}`, colour: "warn", at: { yAxis: budget } },
  ].filter(Boolean);
  // A mark's line does not stretch its axis, so a hidden point stands where the lines cross.
  const corner = [deadline ? deadline / unit.scale : points[0][0], budget ?? points[0][1]];
  const [times, costs] = [0, 1].map((axis) => [...points, corner].map((point) => point[axis]));
  const describe = ({ dataIndex }) => {
    const option = choices[dataIndex];
    return [
      `${option.name}: ${strategy(option.strategy)}`,
      ["Time", span(option.totals.time_s)],
      [costName, money(option.cost)],
      ["Devices", count(option.devices_used)],
      ["Peak memory", size(option.estimate.peak_memory_bytes)],
    ];
  };
  const point = (option) => ({
    value: place(option),
    symbol: option.misses.length ? "diamond" : "circle",
    symbolSize: option.name === plan.name ? 16 : 13,
    itemStyle: { color: colour(kindOf(option).colour), borderColor: colour("surface"), opacity: 1 },
  });
  const mark = (limit) => ({ ...limit.at, lineStyle: { color: colour(limit.colour), width: 1.5 } });
  const label = (index, width) => `#${index + 1}${width < NAMES_FROM_PIXELS ? "" : ` · ${choices[index].name}`}`;
  const options = () => ({
    grid: grid({ right: 24, top: 16 }),
    tooltip: tooltip("item", describe),
    xAxis: axisFor(times, `Time for ${count(steps)} steps`, (value) => (value ? `${figure(value)} ${unit.name}` : "0")),
    yAxis: axisFor(costs, costName, figure),
    series: [
      { type: "scatter", z: 4, data: choices.map(point) },
      { type: "line", z: 2, silent: true, showSymbol: false, color: colour("edge"), data: frontier.map(place) },
      {
        type: "scatter",
        silent: true,
        symbolSize: 0,
        data: [corner],
        markLine: { silent: true, symbol: "none", precision: 12, label: { show: false }, data: limits.map(mark) },
      },
      labelSeries(points, label, deadline && corner[0]),
      // Again, so that no near alternative hides it.
      { type: "scatter", z: 5, silent: true, data: [point(plan)] },
    ],
  });
  const kinds = Object.values(KINDS).filter((kind) => choices.some((choice) => kindOf(choice) === kind));
  const key = legend([...kinds, ...limits.map((limit) => ({ ...limit, line: true }))]);
  return [key, chart("Predicted time against cost, for the options in the table", 320, options)];
}
