// Time as bars, split into the parts that the service names.

import { percent, seconds, strategy } from "../format.js";
import { categoryAxis, chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";

const COLOURS = { Compute: "compute", Communication: "communication", "Host transfers": "optimizer", Bubble: "bubble" };

/** Each bar has a `name`, a `strategy`, and `parts_s`: each part's seconds by its name. */
export function stepTimeChart(bars, height, what = "Predicted step time") {
  const names = Object.keys(COLOURS).filter((name) => bars.some((bar) => bar.parts_s[name] >= 1e-9));
  const totals = bars.map((bar) => Object.values(bar.parts_s).reduce((sum, part) => sum + part));
  const describe = ({ dataIndex: index }) => {
    const share = ([name, part]) => [name, `${seconds(part)} (${percent(part / totals[index])})`];
    const parts = Object.entries(bars[index].parts_s).filter(([name]) => names.includes(name));
    return [strategy(bars[index].strategy), ...parts.map(share), ["In all", seconds(totals[index])]];
  };
  const options = () => ({
    grid: grid({ right: 64, top: 0 }),
    tooltip: tooltip("axis", describe),
    xAxis: valueAxis((value) => (value ? seconds(value) : "0"), { splitNumber: 4 }),
    yAxis: categoryAxis(
      bars.map((bar) => bar.name),
      { inverse: true },
      { color: colour("text"), fontWeight: 600 },
    ),
    series: names.map((name) => ({
      type: "bar",
      stack: "step",
      barMaxWidth: 28,
      color: colour(COLOURS[name]),
      data: bars.map((bar) => bar.parts_s[name] ?? 0),
      label: {
        show: name === names.at(-1),
        position: "right",
        color: colour("text"),
        formatter: ({ dataIndex }) => seconds(totals[dataIndex]),
      },
    })),
  });
  const label = `${what}: ${bars.map((bar, index) => `${bar.name} ${seconds(totals[index])}`).join(", ")}`;
  return [legend(names.map((name) => ({ name, colour: COLOURS[name] }))), chart(label, height, options)];
}
