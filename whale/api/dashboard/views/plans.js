// The stored plans: search them, and pick some to compare.

import { address, compareAddress, go, MOST_COMPARED, remember } from "../address.js";
import { compute } from "../api.js";
import { fill, h } from "../dom.js";
import { aimOf, count, dotted, plural, seconds, settings, size, strategy } from "../format.js";
import { Listing } from "../listing.js";
import { actionButton, badge, busy, empty, heading, notice, table, when } from "../widgets.js";

// Its classifier holds nine tenths of the weights, so splitting that one layer beats plain data parallelism.
const EXAMPLE = { model: "resnet50-100k", cluster: "8xV100-16GB", batch_size: 256 };

export async function plansView(context) {
  const picker = new Picker(context.query.get("picked"));
  const listing = new Listing("plans", { q: "" }, context, ({ items }) => {
    if (!items.length) return empty("No plan matches", "Each word must be in one plan's row.");
    return table("Plans", columns(picker), items);
  });
  await listing.load();
  const top = heading(
    "Plans",
    "Ways to split a model over a cluster. Times and memory are predictions of the cost model.",
    h("a.button.primary", { href: address("/new") }, "New plan"),
  );
  if (!listing.page.total && !listing.filters.q) return [top, firstVisit(context.signal)];
  const search = listing.searchBox("Search plans", "Search by name, model, setting or id");
  return [top, h("div.card", h("div.toolbar", search, picker.element), listing.element)];
}

const modelOf = (plan) => plan.model_label ?? plan.model;

function columns(picker) {
  const name = (plan) => [
    h("a.strong", { href: address(`/plans/${plan.id}`) }, plan.label ?? modelOf(plan)),
    plan.label && h("small", modelOf(plan)),
    h("small.id", plan.id),
  ];
  const length = (plan) => plan.seq_len && h("small", `length ${count(plan.seq_len)}`);
  return [
    ["Pick", (plan) => picker.box(plan)],
    ["Plan", name],
    ["Strategy", (plan) => [strategy(plan.strategy), h("small", aimOf(plan))]],
    ["Cluster", (plan) => [plan.cluster, h("small.whole", `on ${plural(plan.devices_used, "device")}`)]],
    [
      "Precision, runtime, attention",
      (plan) => [plan.precision, h("small.whole", settings({ ...plan, precision: null }))],
    ],
    ["Batch>", (plan) => [count(plan.batch_size), length(plan)]],
    ["Step>", (plan) => h("b", seconds(plan.step_time_s))],
    ["Peak memory>", (plan) => [!plan.fits && [badge("bad", "No fit"), " "], size(plan.peak_memory_bytes)]],
    ["Created>", (plan) => when(plan.created_at)],
  ];
}

/** The plans picked for comparison, in order. They outlast searching and paging. */
class Picker {
  #status = h("span.muted", { role: "status" });
  #clear = h("button", { onclick: () => this.#set([]) }, "Clear");
  #compare = h("button.primary", { onclick: () => go(compareAddress(this.ids)) }, "Compare");
  element = h("div.actions", this.#status, this.#clear, this.#compare);

  constructor(picked) {
    this.ids = [...new Set(picked?.split(",").filter(Boolean))].slice(0, MOST_COMPARED);
    this.#show([]);
  }

  box(plan) {
    const onchange = () => this.#set(box.checked ? [...this.ids, plan.id] : this.ids.filter((id) => id !== plan.id));
    const label = `Pick ${dotted(plan.label, modelOf(plan), strategy(plan.strategy), settings(plan))}`;
    const box = h("input", { type: "checkbox", value: plan.id, "aria-label": label, onchange });
    this.#show([box]);
    return box;
  }

  #set(ids) {
    this.ids = ids;
    remember({ picked: ids.join(",") });
    this.#show(document.querySelectorAll("td input[type=checkbox]"));
  }

  #show(boxes) {
    const picked = this.ids.length;
    for (const box of boxes) {
      box.checked = this.ids.includes(box.value);
      box.disabled = !box.checked && picked === MOST_COMPARED;
    }
    const said = ["Pick two to four plans", "1 plan picked as the baseline"][picked];
    this.#status.textContent = said ?? `${plural(picked, "plan")} picked`;
    this.#clear.hidden = !picked;
    this.#compare.disabled = picked < 2;
  }
}

function firstVisit(signal) {
  const status = h("div");
  const progress = (text) => fill(status, busy(text));
  const run = async () => {
    progress("Starting");
    try {
      const baseline = await compute("estimates", { ...EXAMPLE, strategy: "dp=8" }, progress, signal);
      const found = await compute("plans", EXAMPLE, progress, signal);
      go(compareAddress([baseline.id, found.id]));
    } catch (error) {
      fill(status, notice("bad", error.message));
    }
  };
  const text =
    "See what the planner does with ResNet-50 and 100,000 classes on 8 V100s, beside plain data parallelism. " +
    "It needs no GPU.";
  const own = h("a.button", { href: address("/new") }, "Plan your own model");
  return h(
    "div.card",
    empty("No plans yet", text, actionButton("button.primary", "Run the example", run), own),
    status,
  );
}
