// Step time as bars, split into compute, communication and bubble.

import { TIME_PARTS } from "../figures.js";
import { percent, seconds, strategy } from "../format.js";
import { categoryAxis, chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";

/** Each bar has a `name`, a `strategy` and an `estimate`. */
export function stepTimeChart(bars, height) {
  const total = (index) => seconds(bars[index].estimate.step_time_s);
  const describe = ({ dataIndex }) => {
    const { estimate } = bars[dataIndex];
    const title = strategy(bars[dataIndex].strategy);
    const share = (key) => `${seconds(estimate[key])} (${percent(estimate[key] / estimate.step_time_s)})`;
    return [title, ...TIME_PARTS.map(({ name, key }) => [name, share(key)]), ["Predicted step", total(dataIndex)]];
  };
  const options = () => ({
    grid: grid({ right: 60, top: 0 }),
    tooltip: tooltip("axis", describe),
    xAxis: valueAxis((value) => (value ? seconds(value) : "0"), { splitNumber: 4 }),
    yAxis: categoryAxis(
      bars.map((bar) => bar.name),
      { inverse: true },
      { color: colour("text"), fontWeight: 600 },
    ),
    series: TIME_PARTS.map((part) => ({
      type: "bar",
      stack: "step",
      barMaxWidth: 28,
      color: colour(part.colour),
      data: bars.map((bar) => bar.estimate[part.key]),
      label: {
        show: part === TIME_PARTS.at(-1),
        position: "right",
        color: colour("text"),
        formatter: ({ dataIndex }) => total(dataIndex),
      },
    })),
  });
  const label = `Predicted step time: ${bars.map((bar, index) => `${bar.name} ${total(index)}`).join(", ")}`;
  return [legend(TIME_PARTS), chart(label, height, options)];
}
