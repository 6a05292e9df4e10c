// The form that searches for a plan, or prices a strategy. With ?from=PLAN it holds that plan's whole request.

import { address, compareAddress, go } from "../address.js";
import { compute, get, getForm, path } from "../api.js";
import { fill, h, toast } from "../dom.js";
import { clusterFields, example, readCluster } from "../form/cluster.js";
import { keepDraft, restoreDraft, setValues } from "../form/draft.js";
import { clearFaults, fault, showFault } from "../form/faults.js";
import { modelControl, modelControls, modelFields, modelHint, modelValues, readModel } from "../form/model.js";
import { optionFields, optionsOf, readOptions } from "../form/options.js";
import { strategy } from "../format.js";
import { busy, card, choice, field, heading, table } from "../widgets.js";

// A stored profile was captured with these, and cannot be given others.
const FIXED_BY_PROFILE = ["seq_len", "precision", "lora"];
const MODES = {
  plans: {
    name: "Find the best plan",
    submit: "Find a plan",
    hint: "Optional. The keys that you give are pinned, and the rest is searched. ",
  },
  estimates: { name: "Price my strategy", submit: "Price the strategy", hint: "A key that you leave out is off. " },
};
const FRESH = { route: "plans", body: { model: "gpt2", batch_size: 64 }, cluster_text: "8xA100-80GB" };

export async function requestView({ query, signal }) {
  const from = query.get("from");
  const [catalogue, { items: profiles }, offered, origin, past] = await Promise.all([
    get("clusters", signal),
    get("profiles?limit=200", signal),
    getForm(signal),
    from && get(path`plans/${from}/summary`, signal),
    from && get(path`plans/${from}/request`, signal),
  ]);
  const values = firstValues(past || FRESH, query);
  const isUnlisted = /^[0-9a-f]{16}$/.test(values.model) && !profiles.some(({ id }) => id === values.model);
  if (isUnlisted) profiles.unshift(await get(path`profiles/${values.model}`, signal));
  const options = optionsOf(offered, past?.body.runtime);
  const form = buildForm(catalogue.presets, profiles, options, origin, signal);
  setValues(form, values);
  restoreDraft(form);
  const adapt = () => adaptForm(form.elements, profiles, options);
  form.addEventListener("change", adapt);
  form.addEventListener("input", () => keepDraft(form));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(form, () => readForm(form.elements, options, past), origin, signal);
  });
  adapt();
  return [top(origin), h("div.split.form", form, help(offered.strategy_keys, catalogue.devices))];
}

function top(origin) {
  if (!origin) {
    return heading(
      "New plan",
      "The planner needs no GPU: it predicts from the model's graph and the devices' data sheets.",
    );
  }
  const name = origin.label ?? `${origin.model_label ?? origin.model} on ${origin.cluster}`;
  const link = h("a", { href: address(`/plans/${origin.id}`) }, name);
  return heading("Change a plan", [
    "This is the request for ",
    link,
    ". Change any of it to see the new plan beside that one.",
  ]);
}

/** The address may give another model, mode or strategy than the request does. */
function firstValues({ route, body, cluster_text: cluster }, query) {
  return {
    ...body,
    ...modelValues(query.get("model") ?? body.model),
    mode: Object.hasOwn(MODES, query.get("mode")) ? query.get("mode") : route,
    strategy: strategy(query.get("strategy") ?? body.strategy ?? ""),
    runtime: body.runtime?.name ?? body.runtime,
    cluster,
  };
}

function buildForm(presets, profiles, options, origin, signal) {
  const modes = Object.fromEntries(Object.entries(MODES).map(([route, mode]) => [route, mode.name]));
  const { settings, training, aim } = Object.groupBy(options, ({ section }) => section);
  const text = h("textarea", { name: "strategy", placeholder: "dp=4,tp=2", spellcheck: "false" });
  // It is one line, however it wraps.
  text.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    text.form.requestSubmit();
  });
  const hint = [h("span.mode-hint"), origin && example(text, "That plan's strategy", strategy(origin.strategy))];
  return h(
    "form.card.request",
    choice("mode", "What to do", modes, "plans"),
    modelFields(presets, profiles),
    clusterFields(signal),
    optionFields(settings),
    field("Strategy", text, hint),
    h("fieldset.stack", h("legend", "Amount of training"), optionFields(training)),
    h("fieldset.stack", { name: "aim" }, h("legend", "Aim"), optionFields(aim)),
    h("div.outcome.progress"),
    h("div.actions", h("button.primary", { name: "send" })),
  );
}

/** Show only the fields that apply. A disabled field is neither checked nor sent. */
function adaptForm(elements, profiles, options) {
  const route = elements.mode.value;
  const profile = profiles.find(({ id }) => id === elements.model.value);
  const applies = modelControls(elements);
  for (const { name, routes } of options) {
    applies[name] = routes.includes(route) && !(profile && FIXED_BY_PROFILE.includes(name));
  }
  for (const [name, shown] of Object.entries(applies)) {
    elements[name].disabled = elements[name].parentElement.hidden = !shown;
  }
  if (profile?.fixed_batch_size) elements.batch_size.value = profile.fixed_batch_size;
  elements.aim.hidden = route !== "plans";
  elements.model.nextElementSibling.textContent = modelHint(profile);
  elements.strategy.parentElement.querySelector(".mode-hint").textContent = MODES[route].hint;
  elements.send.textContent = MODES[route].submit;
}

async function readForm(elements, options, past) {
  const [route, pins] = [elements.mode.value, elements.strategy.value.trim()];
  const body = {
    model: await readModel(elements),
    cluster: readCluster(elements, past),
    ...readOptions(elements, options),
    ...(pins && { strategy: pins }),
  };
  if (route === "estimates" && !pins)
    throw fault("strategy", "Which strategy should be priced? Write one, as in dp=4,tp=2.");
  if (body.runtime && body.runtime === past?.body.runtime?.name) body.runtime = past.body.runtime;
  return [route, body];
}

async function submit(form, read, origin, signal) {
  const { elements } = form;
  if (elements.send.ariaDisabled) return;
  const outcome = form.querySelector(".progress");
  const progress = (text) => fill(outcome, busy(text));
  clearFaults(form);
  elements.send.ariaDisabled = "true";
  progress("Sending");
  try {
    const plan = await compute(...(await read()), progress, signal);
    if (origin?.id === plan.id) toast("That request gives the same plan.");
    go(origin && origin.id !== plan.id ? compareAddress([origin.id, plan.id]) : address(`/plans/${plan.id}`));
  } catch (error) {
    fill(outcome);
    const name = error.field?.split(".")[0] ?? "";
    showFault(name === "model" ? modelControl(elements) : elements.namedItem(name), error.message, outcome);
  }
  elements.send.ariaDisabled = null;
}

function help(strategyKeys, devices) {
  const keys = table(
    "Strategy keys",
    [
      ["Key", (key) => h("code", key.name)],
      ["Meaning", ({ meaning, choices }) => (choices.length ? `${meaning}: ${choices.join(", ")}` : meaning)],
    ],
    strategyKeys,
  );
  const names = h(
    "div.tags",
    devices.map((entry) => h("code", entry.device.name)),
  );
  return h("div.stack.help", card("Strategy keys", "", keys), card("Devices in the catalogue", "", names));
}
