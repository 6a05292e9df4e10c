// A job's metrics by epoch, with those on its validation data beside them.

import { legend } from "../charts/chart.js";
import { EPOCH_LINES, metricChart, metricText } from "../charts/steps.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { card, refill, table } from "../widgets.js";

/** `show` takes the job's epochs, each time that they are read. */
export function jobEpochs() {
  let epochs = [];
  const charts = new Map();
  const [figures, rows] = [h("div.multiples.wide"), h("div.epochs")];
  const element = card("Metrics by epoch", "", legend(EPOCH_LINES), figures, rows);
  const show = (latest) => {
    element.hidden = !latest.length;
    if (JSON.stringify(latest) === JSON.stringify(epochs)) return;
    epochs = latest;
    const names = [...new Set(epochs.flatMap(({ metrics }) => Object.keys(metrics)))];
    for (const metric of new Set(names.map((name) => name.replace(/^val_/, "")))) {
      if (!charts.has(metric)) {
        charts.set(
          metric,
          metricChart(metric, () => epochs),
        );
        figures.append(h("figure", h("figcaption", metric), charts.get(metric)));
      }
      charts.get(metric).redraw();
    }
    const columns = [
      ["Epoch", ({ epoch }) => count(epoch)],
      ["Last step>", ({ step }) => count(step)],
      ...names.map((name) => [`${name}>`, ({ metrics }) => metricText(metrics[name])]),
    ];
    refill(rows, table("Epochs", columns, epochs.toReversed()));
  };
  return { element, show };
}
