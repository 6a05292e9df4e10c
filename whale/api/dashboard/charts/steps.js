// A job's figures by step. Both charts read an array that grows, and `redraw` shows what it then holds.

import { count, figure, seconds } from "../format.js";
import { chart, colour, grid, legend, tooltip, valueAxis } from "./chart.js";

const stepAxis = () =>
  valueAxis(count, {
    name: "Step",
    nameGap: 26,
    minInterval: 1,
    min: "dataMin",
    max: "dataMax",
    splitLine: { show: false },
  });

function line(steps, key) {
  return {
    type: "line",
    color: colour("compute"),
    lineStyle: { width: 1.75 },
    showSymbol: steps.length < 30,
    // A long run has more steps than the chart has pixels. This thinning keeps the spikes.
    sampling: "minmax",
    data: steps.map((step) => [step.step, step[key]]),
  };
}

export function lossChart(steps) {
  const describe = ({ value: [step, loss] }) => [`Step ${count(step)}`, ["Loss", loss?.toPrecision(5) ?? "Not finite"]];
  const options = () => ({
    grid: grid(),
    tooltip: tooltip("axis", describe, "line"),
    xAxis: stepAxis(),
    yAxis: valueAxis((value) => `${Number(value.toPrecision(5))}`, { scale: true }),
    series: [line(steps, "loss")],
  });
  return [legend([{ name: "Training loss", colour: "compute" }]), chart("The loss by step", 240, options)];
}

/** `predicted` returns the plan's step time, or null before there is a plan. */
export function speedChart(steps, predicted) {
  const describe = ({ value: [number] }) => {
    const step = steps.find((candidate) => candidate.step === number);
    return [
      `Step ${count(number)}`,
      ["Measured", seconds(step.step_time_s)],
      ["Samples a second", figure(step.samples_per_s)],
    ];
  };
  const options = () => {
    const ends = predicted() && steps.length ? [steps[0], steps.at(-1)] : [];
    const style = { color: colour("communication"), lineStyle: { type: "dashed" }, showSymbol: false };
    return {
      grid: grid(),
      tooltip: tooltip("axis", describe, "line"),
      xAxis: stepAxis(),
      // The first step builds the graph, and can take a thousand times as long as the rest.
      yAxis: valueAxis((value) => seconds(value), { type: "log" }),
      series: [
        line(steps, "step_time_s"),
        { type: "line", ...style, data: ends.map(({ step }) => [step, predicted()]) },
      ],
    };
  };
  const parts = [
    { name: "Measured", colour: "compute" },
    { name: "Predicted", colour: "communication", line: true },
  ];
  return [legend(parts), chart("The measured step time by step, beside the predicted", 240, options)];
}
