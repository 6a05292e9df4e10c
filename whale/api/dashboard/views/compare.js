// Two to four plans side by side. The first in the address is the baseline.

import { address, MOST_COMPARED, remember } from "../address.js";
import { get, path } from "../api.js";
import { memoryChart, memoryLegend } from "../charts/memory.js";
import { stepTimeChart } from "../charts/step-time.js";
import { compare, sameBatch, sameModel } from "../comparison.js";
import { fill, h } from "../dom.js";
import { change, count, figure, plural, seconds, size, strategy } from "../format.js";
import { badge, card, copyLinkButton, emptyPage, heading, notice } from "../widgets.js";

const letter = (index) => "ABCD"[index];
const mark = (index) => h("span.letter", letter(index));
const idsOf = (plans) => plans.map((plan) => plan.id);

export async function compareView({ query, signal }) {
  const ids = [...new Set(query.get("plans")?.split(",").filter(Boolean))];
  if (ids.length < 2 || ids.length > MOST_COMPARED) {
    const pick = h("a.button.primary", { href: address("/plans", { picked: ids.join(",") }) }, "Pick plans");
    return emptyPage("Compare plans", `A comparison takes two to four plans, and this has ${ids.length}.`, pick);
  }
  const first = await Promise.all(ids.map((id) => get(path`plans/${id}`, signal)));
  const { ranking } = await get(`comparisons?${new URLSearchParams(ids.map((id) => ["plan", id]))}`, signal);
  const page = h("div.stack");
  const draw = (plans) => fill(page, comparison(plans, rearrange, ranking));
  const rearrange = (plans) => {
    remember({ plans: idsOf(plans).join(",") });
    draw(plans);
    page.querySelector(".contender a").focus({ preventScroll: true });
  };
  draw(first);
  return page;
}

function comparison(plans, rearrange, ranking) {
  const more = address("/plans", { picked: idsOf(plans).join(",") });
  const bars = plans.map((plan, index) => ({ ...plan, name: letter(index) }));
  const memory = (plan, index) => {
    const { peak_bytes: peak, capacity_bytes: capacity } = plan.estimate.memory;
    const caption = h("figcaption", mark(index), `${size(peak)} of ${size(capacity)}`);
    return h("figure", caption, memoryChart(plan, 160, plans));
  };
  return [
    heading(
      "Compare plans",
      verdict(plans),
      plans.length < MOST_COMPARED && h("a.button", { href: more }, "Add a plan"),
      copyLinkButton(),
    ),
    caution(plans),
    h(
      "div.contenders",
      plans.map((_, index) => contender(plans, index, rearrange)),
    ),
    h(
      "div.split.charts",
      card("Predicted step time", "On the busiest stage", stepTimeChart(bars, 186)),
      card(
        "Predicted memory by stage",
        "Each stage's fullest device",
        memoryLegend(),
        h("div.multiples", plans.map(memory)),
      ),
    ),
    reasons(plans, ranking),
    h("div.card.flush", fieldTable(plans)),
  ];
}

/** The reasons are given against the best plan, so they go when that one is removed. */
function reasons(plans, ranking) {
  const place = (verdict) => idsOf(plans).indexOf(verdict.plan.name);
  const lines = ranking
    .filter((verdict) => place(verdict) >= 0 && verdict.reasons.length)
    .map((verdict) => h("li", h("b", `Plan ${letter(place(verdict))}. `), verdict.reasons.join(" ")));
  const best = place(ranking[0]);
  return (
    sameModel(plans) &&
    best >= 0 &&
    lines.length > 0 &&
    card(`Why the others lose to plan ${letter(best)}`, "", h("ul.prose", lines))
  );
}

/** Throughput ranks plans even when their batches differ. */
function verdict(plans) {
  if (!sameModel(plans)) return "Every figure is a prediction of the cost model.";
  const rate = (plan) => plan.estimate.samples_per_s;
  const [fastest] = plans.filter((plan) => plan.estimate.fits).sort((a, b) => rate(b) - rate(a));
  if (!fastest) return "None of these plans is predicted to fit in memory.";
  const among = plans.every((plan) => plan.estimate.fits) ? "" : " of those that fit";
  if (fastest === plans[0]) return `The baseline is predicted to be the fastest${among}.`;
  const speed = `${figure(rate(fastest) / rate(plans[0]))}× the baseline's throughput`;
  return `Plan ${letter(plans.indexOf(fastest))} is predicted to be the fastest${among}, at ${speed}.`;
}

function caution(plans) {
  if (!sameModel(plans))
    return notice("warn", "The models or their sequence lengths differ, so no value is marked best.");
  return !sameBatch(plans) && notice("warn", "The batch sizes differ, so compare samples a second and not step times.");
}

function contender(plans, index, rearrange) {
  const plan = plans[index];
  const others = plans.filter((other) => other !== plan);
  const act = (text, label, order) =>
    h("button.chip", { "aria-label": label, title: label, onclick: () => rearrange(order) }, text);
  return h(
    `article.card.contender${index ? "" : ".baseline"}`,
    { "aria-label": `Plan ${letter(index)}` },
    h("a.strong", { href: address(`/plans/${plan.id}`) }, mark(index), strategy(plan.strategy)),
    h(
      "p.muted",
      [plan.model.name, `batch ${count(plan.batch_size)}`, plan.cluster.name, plural(plan.devices_used, "device")].join(
        " · ",
      ),
    ),
    h(
      "div.toolbar",
      h(
        "span",
        h("b.big", seconds(plan.estimate.step_time_s)),
        " ",
        plan.estimate.fits ? h("small.muted", "a step") : badge("bad", "No fit"),
      ),
      h(
        "div.actions",
        index ? act("Pin", `Pin as baseline: plan ${letter(index)}`, [plan, ...others]) : badge("accent", "Baseline"),
        others.length > 1 && act("Remove", `Remove plan ${letter(index)}`, others),
      ),
    ),
  );
}

function fieldTable(plans) {
  const rows = compare(plans);
  const header = (plan, index) =>
    h(
      "th",
      { scope: "col", title: strategy(plan.strategy) },
      mark(index),
      !plan.estimate.fits && [badge("bad", "No fit"), " "],
      index ? strategy(plan.strategy) : "Baseline",
    );
  const group = (title, members) =>
    members.length > 0 &&
    h(
      "tbody",
      { "aria-label": title },
      h("tr.group", h("th", { scope: "rowgroup", colspan: plans.length + 1 }, `${title} (${members.length})`)),
      members.map(({ name, cells }) =>
        h(
          "tr",
          h("th", { scope: "row" }, name),
          cells.map((one) => cell(one, cells[0])),
        ),
      ),
    );
  return h(
    "table.comparison",
    { "aria-label": "Comparison" },
    h("thead", h("tr", h("th", { scope: "col" }, "Predictions and settings"), plans.map(header))),
    group(
      "Differences",
      rows.filter((row) => row.differs),
    ),
    group(
      "The same in all",
      rows.filter((row) => !row.differs),
    ),
  );
}

function cell({ value, text, numeric, fits, best }, baseline) {
  const comparable = numeric && text !== baseline.text && baseline.value >= 1e-9;
  const against = comparable && h("small", { title: "Against the baseline" }, change(value, baseline.value));
  return h(best ? "td.best" : fits ? "td" : "td.muted", h("span", text), against, best && badge("good", "Best"));
}
