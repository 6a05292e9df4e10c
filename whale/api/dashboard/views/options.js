// A plan's alternatives, by the time and the money that the whole training takes.

import { address } from "../address.js";
import { tradeoffChart } from "../charts/tradeoff.js";
import { h } from "../dom.js";
import { count, money, plural, seconds, size, span, strategy } from "../format.js";
import { badge, card, table } from "../widgets.js";

const MISSES = { memory: "No fit", deadline: "Misses the deadline", budget: "Over the budget" };

export const costName = (options) => (options.is_priced ? "Cost" : "Device-hours");

export function optionsCard(id, options) {
  const { choices, baselines, plan } = options;
  const hasLimits = Boolean(options.deadline_s || options.budget);
  const limits = ({ misses }) => {
    const missed = misses.map((limit) => badge("bad", MISSES[limit]));
    return h("div.tags", missed.length ? missed : badge("good", hasLimits ? "Within the limits" : "Fits"));
  };
  const open = (option) => {
    const href = address("/new", { from: id, mode: "estimates", strategy: option.strategy });
    return option.name !== plan.name && h("a.button.chip", { href, "aria-label": `Try ${option.name}` }, "Try");
  };
  const columns = (title, prefix) => [
    [title, (option, index) => [h("b", prefix(index), option.name), h("small", strategy(option.strategy))]],
    ["Time>", (option) => h("b", span(option.totals.time_s))],
    [`${costName(options)}>`, (option) => h("b", money(option.cost))],
    ["Limits", limits],
    ["Devices>", (option) => count(option.devices_used)],
    ["Step>", (option) => seconds(option.estimate.step_time_s)],
    ["Peak memory>", (option) => size(option.estimate.peak_memory_bytes)],
    [">", open],
  ];
  const unit = options.is_priced
    ? "Whole nodes are paid for, in the cluster's currency"
    : "A price_per_hour in the cluster turns device-hours into money";
  return card(
    "Time against cost",
    `Predicted for ${plural(options.steps, "step")}. ${unit}.`,
    h("p", options.verdict),
    (choices.length > 1 || hasLimits) && tradeoffChart(options, costName(options)),
    h(
      "div.options",
      table(
        "Options",
        columns("Option", (index) => choices.length > 1 && h("span.muted", `#${index + 1} · `)),
        choices,
      ),
      baselines.length > 0 &&
        table(
          "Baselines",
          columns("Baseline, for reference", () => ""),
          baselines,
        ),
    ),
  );
}
