// A job's figures by step and by epoch. The charts read an array that grows, and `redraw` shows what it then holds.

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

export const EPOCH_LINES = [
  { name: "Training", colour: "compute", prefix: "" },
  { name: "Validation", colour: "communication", prefix: "val_" },
];

export const metricText = (value) => (value === undefined ? "–" : (value?.toPrecision(4) ?? "Not finite"));

/** One metric by epoch, on the training and the validation data. `epochs` returns the job's. */
export function metricChart(metric, epochs) {
  const describe = ({ value: [number] }) => {
    const { metrics } = epochs().find(({ epoch }) => epoch === number);
    return [
      `Epoch ${count(number)}`,
      ...EPOCH_LINES.map(({ name, prefix }) => [name, metricText(metrics[prefix + metric])]),
    ];
  };
  const series = ({ colour: tone, prefix }) => {
    const measured = epochs().filter(({ metrics }) => prefix + metric in metrics);
    const data = measured.map(({ epoch, metrics }) => [epoch, metrics[prefix + metric]]);
    return { type: "line", color: colour(tone), showSymbol: data.length < 30, data };
  };
  const options = () => ({
    grid: grid(),
    tooltip: tooltip("axis", describe, "line"),
    xAxis: { ...stepAxis(), name: "Epoch" },
    yAxis: valueAxis((value) => `${Number(value.toPrecision(5))}`, { scale: true, splitNumber: 3 }),
    series: EPOCH_LINES.map(series),
  });
  return chart(`${metric} by epoch`, 180, options);
}
