// Two to four plans side by side. The first in the address is the baseline, and the service gives every verdict.

import { address, compareAddress, go, MOST_COMPARED } from "../address.js";
import { get, path } from "../api.js";
import { memoryChart, memoryLegend } from "../charts/memory.js";
import { stepTimeChart } from "../charts/step-time.js";
import { h } from "../dom.js";
import { change, count, dotted, figure, percent, plural, seconds, settings, size, strategy } from "../format.js";
import { badge, bullets, card, copyLinkButton, emptyPage, heading, notes } from "../widgets.js";

const mark = (plan) => h("span.letter", plan.letter);
const idsOf = (plans) => plans.map((plan) => plan.id);

export async function compareView({ query, signal }) {
  const ids = [...new Set(query.get("plans")?.split(",").filter(Boolean))];
  const pick = address("/plans", { picked: ids.join(",") });
  if (ids.length < 2 || ids.length > MOST_COMPARED) {
    const text = `A comparison takes two to four plans, and this has ${ids.length}.`;
    return emptyPage("Compare plans", text, h("a.button.primary", { href: pick }, "Pick plans"));
  }
  const summaries = await Promise.all(ids.map((id) => get(path`plans/${id}/summary`, signal)));
  const [comparison, ...documents] = await Promise.all([
    get(`comparisons?${new URLSearchParams(ids.map((id) => ["plan", id]))}`, signal),
    ...ids.map((id) => get(path`plans/${id}`, signal)),
  ]);
  const plans = documents.map((plan, index) => {
    const { letter } = comparison.ranking.find((verdict) => verdict.plan.name === plan.id);
    return { ...plan, letter, summary: summaries[index] };
  });
  const more = plans.length < MOST_COMPARED && h("a.button", { href: pick }, "Add a plan");
  const contenders = plans.map((plan) => contender(plan, plans, comparison));
  return [
    heading("Compare plans", comparison.summary, more, copyLinkButton()),
    notes(comparison.notes),
    h("div.contenders", contenders),
    h("div.split.charts", times(plans, comparison), memories(plans)),
    reasons(comparison),
    h("div.card.flush", fieldTable(plans, comparison)),
  ];
}

function contender(plan, plans, { per }) {
  const { letter, summary, estimate } = plan;
  const others = plans.filter((other) => other !== plan);
  const isBaseline = plan === plans[0];
  const act = (text, label, order) =>
    h("button.chip", { "aria-label": label, title: label, onclick: () => go(compareAddress(idsOf(order))) }, text);
  const where = [`batch ${count(plan.batch_size)}`, plan.cluster.name, plural(plan.devices_used, "device")];
  // A smaller batch has a shorter step, which says nothing of its speed.
  const [pace, unit] =
    per === "step" ? [seconds(estimate.step_time_s), "a step"] : [figure(estimate.samples_per_s), "samples a second"];
  return h(
    `article.card.contender${isBaseline ? ".baseline" : ""}`,
    { "aria-label": `Plan ${letter}` },
    h(
      "header",
      h("a.strong", { href: address(`/plans/${plan.id}`) }, mark(plan), summary.label ?? strategy(plan.strategy)),
      isBaseline && badge("accent", "Baseline"),
    ),
    h(
      "div.muted",
      summary.label && h("p", strategy(plan.strategy)),
      h("p", dotted(summary.model_label ?? plan.model.name, ...where)),
      h("p", settings(plan)),
    ),
    h(
      "div.toolbar",
      h("span", h("b.big", pace), " ", estimate.fits ? h("small.muted", unit) : badge("bad", "No fit")),
      h(
        "div.actions",
        !isBaseline && act("Pin", `Pin as baseline: plan ${letter}`, [plan, ...others]),
        h(
          "a.button.chip",
          { href: address("/new", { from: plan.id }), "aria-label": `Change plan ${letter}` },
          "Change",
        ),
        others.length > 1 && act("Remove", `Remove plan ${letter}`, others),
      ),
    ),
  );
}

function times(plans, { per, parts_s: parts }) {
  const bars = plans.map((plan, index) => ({ name: plan.letter, strategy: plan.strategy, parts_s: parts[index] }));
  const title = per === "step" ? "Predicted step time" : "Predicted time a sample";
  return card(title, "On the busiest devices", stepTimeChart(bars, 186, title));
}

function memories(plans) {
  const memory = (plan) => {
    const { peak_bytes: peak, capacity_bytes: capacity } = plan.estimate.memory;
    return h(
      "figure",
      h("figcaption", mark(plan), `${size(peak)}, ${percent(peak / capacity)}`),
      memoryChart(plan, 160, plans),
    );
  };
  const charts = h("div.multiples", plans.map(memory));
  return card("Predicted memory", "The fullest device of each stage or group", memoryLegend(), charts);
}

function reasons({ ranking, winner }) {
  const lines = ranking
    .filter((verdict) => verdict.reasons.length)
    .map((verdict) => [h("b", `Plan ${verdict.letter}. `), verdict.reasons.join(" ")]);
  const title = winner ? `Why the others lose to plan ${ranking[0].letter}` : "What does not fit";
  return lines.length > 0 && card(title, "", bullets(lines));
}

function fieldTable(plans, { rows, same_work: sameWork }) {
  const header = (plan, index) =>
    h(
      "th",
      { scope: "col" },
      mark(plan),
      !plan.estimate.fits && [badge("bad", "No fit"), " "],
      plan.summary.label ?? strategy(plan.strategy),
    );
  const line = (row) => {
    const cells = plans.map((plan, index) => cell(row, index, plan.estimate.fits, sameWork));
    return h("tr", h("th", { scope: "row" }, row.name), cells);
  };
  const group = (title, members) =>
    members.length > 0 &&
    h(
      "tbody",
      { "aria-label": title },
      h("tr.group", h("th", { scope: "rowgroup", colspan: plans.length + 1 }, `${title} (${members.length})`)),
      members.map(line),
    );
  const { differing = [], same = [] } = Object.groupBy(rows, (row) =>
    new Set(row.texts).size > 1 ? "differing" : "same",
  );
  return h(
    "table.comparison",
    { "aria-label": "Comparison", style: { "--plans": plans.length } },
    h("thead", h("tr", h("th", { scope: "col" }, "Predictions and settings"), plans.map(header))),
    group("Differences", differing),
    group("The same in all", same),
  );
}

function cell({ texts, values, best }, index, fits, sameWork) {
  const isChanged = sameWork && values && texts[index] !== texts[0] && values[0] >= 1e-9;
  const against = isChanged && h("small", { title: "Against the baseline" }, change(values[index], values[0]));
  const isBest = best.includes(index);
  return h(
    isBest ? "td.best" : fits ? "td" : "td.muted",
    h("span", texts[index]),
    against,
    isBest && badge("good", "Best"),
  );
}
