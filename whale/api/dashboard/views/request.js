// The form that searches for a plan, or prices a strategy. With ?from=PLAN it starts from that plan's inputs.

import { address, compareAddress, go } from "../address.js";
import { compute, get, path } from "../api.js";
import { fill, h } from "../dom.js";
import { parameters } from "../format.js";
import { busy, card, choice, heading, notice, table } from "../widgets.js";

const FILE = "file";
const RUNTIMES = ["tensorflow", "xla", "megatron", "fsdp"];
const SEARCH_FIELDS = ["time_limit", "minimize", "steps", "budget", "deadline", "frontier"];
const MODES = {
  plans: {
    name: "Find the best plan",
    submit: "Find a plan",
    hint: "Optional. The keys that you give are pinned, and the rest is searched.",
  },
  estimates: { name: "Price my strategy", submit: "Price the strategy", hint: "A key that you leave out is off." },
};
const PRICED_CLUSTER = `name: my-cluster
nodes:
  - device: V100-16GB
    devices: 8
    count: 8
    network: 35 Gbit/s
    price_per_hour: 24.5`;
const KEYS = [
  ["dp", "Replicas that split the batch"],
  ["tp", "Devices that split each weight"],
  ["pp", "Pipeline stages"],
  ["micro_batch_size", "Samples in one replica's micro-batch"],
  ["schedule", "1f1b, gpipe or eager_1f1b"],
  ["interleave", "Stages that each mesh runs in turn"],
  ["recompute", "none, selective or full"],
  ["zero", "0 to 3: replicas share the optimizer's state, then gradients, then weights"],
  ["offload", "none, optimizer or all: what the host's memory holds"],
  ["sequence_parallel", "true: tp also splits the sequence, between its layers"],
  ["layers", "Blocks in each stage, as in 5:7:6:6"],
  ["split, replicate, stage", "Pins by layer name, as in split=head:4"],
];

export async function requestView({ query, signal }) {
  const [catalogue, profiles, origin] = await Promise.all([
    get("clusters", signal),
    get("profiles", signal),
    query.has("from") ? get(path`plans/${query.get("from")}`, signal) : null,
  ]);
  const wanted = origin?.model.profile ?? query.get("model");
  const stored = profiles.items;
  if (wanted && ![...catalogue.presets, ...stored.map((profile) => profile.id)].includes(wanted)) {
    stored.unshift(await get(path`profiles/${wanted}`, signal));
  }
  const form = buildForm(catalogue.presets, stored, origin);
  form.elements.model.value = wanted ?? "gpt2";
  const adapt = () => adaptForm(form, stored);
  form.addEventListener("change", adapt);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(form, origin, signal);
  });
  adapt();
  const subtitle = origin
    ? `Starts from plan ${origin.id}, and is then compared with it.`
    : "The planner needs no GPU: it predicts from the model's graph and the devices' data sheets.";
  return [heading("New plan", subtitle), h("div.split.form", form, help(catalogue.devices))];
}

function field(label, control, hint) {
  const name = control.name;
  control.id = `field-${name}`;
  control.setAttribute("aria-describedby", `hint-${name}`);
  return h("div.field", h("label", { for: control.id }, label), control, h("small", { id: `hint-${name}` }, hint));
}

function buildForm(presets, profiles, origin) {
  const option = (value, text = value) => h("option", { value }, text);
  const number = (name, more) => h("input", { name, type: "number", min: 1, ...more });
  const profileName = (profile) => `${profile.name} (${parameters(profile.parameters)}, ${profile.id.slice(0, 6)})`;
  const model = h(
    "select",
    { name: "model" },
    h(
      "optgroup",
      { label: "Presets" },
      presets.map((name) => option(name)),
    ),
    profiles.length > 0 &&
      h(
        "optgroup",
        { label: "Stored profiles" },
        profiles.map((p) => option(p.id, profileName(p))),
      ),
    h("optgroup", { label: "Your own" }, option(FILE, "A config.json or a profile, from a file")),
  );
  const cluster = h("textarea", { name: "cluster", rows: 1, required: true, spellcheck: "false" });
  cluster.value = origin?.cluster.name ?? "8xA100-80GB";
  const example = (text, value = text) => {
    const onclick = () => Object.assign(cluster, { value, rows: value.split("\n").length }).focus();
    return h("button.chip", { type: "button", onclick }, text);
  };
  const examples = [example("64xH100"), example("8xV100-32GB+8xP100"), example("YAML, with prices", PRICED_CLUSTER)];
  const precision = h(
    "select",
    { name: "precision" },
    ["float32", "mixed_float16", "mixed_bfloat16"].map((p) => option(p)),
  );
  const runtime = h(
    "select",
    { name: "runtime" },
    option("", "What whale run would use"),
    [...new Set([...RUNTIMES, origin?.runtime].filter(Boolean))].map((name) => option(name)),
  );
  runtime.value = origin?.runtime ?? "";
  const attention = h("select", { name: "attention" }, option("standard"), option("flash"));
  attention.value = origin?.attention ?? "standard";
  const modes = Object.fromEntries(Object.entries(MODES).map(([route, mode]) => [route, mode.name]));
  const strategy = h("input.code", { name: "strategy", placeholder: "dp=4,tp=2", spellcheck: "false" });
  return h(
    "form.card.request",
    choice("mode", "What to do", modes, origin ? "estimates" : "plans"),
    field("Model", model, ["For a Keras model of your own, upload what ", h("code", "whale profile -o"), " writes."]),
    field("File", h("input", { name: "file", type: "file", accept: ".json", required: true })),
    field("Cluster", cluster, ["A shorthand or a cluster file's content. Examples: ", examples]),
    h(
      "div.fields",
      field("Global batch size", number("batch_size", { required: true, value: origin?.batch_size ?? 64 })),
      field("Sequence length", number("seq_len", { placeholder: "The model's own" })),
      field("Precision", precision),
      field("Runtime", runtime),
      field("Attention", attention),
      field("Time limit in seconds", number("time_limit", { placeholder: "The service's own" })),
      field("Minimize", h("select", { name: "minimize" }, option("time"), option("cost"))),
      field("Steps of training", number("steps", { placeholder: "For a budget or a deadline" })),
      field("Budget", number("budget", { min: 0, step: "any", placeholder: "None" })),
      field("Deadline", h("input", { name: "deadline", placeholder: "None, or as in 36h" })),
    ),
    field("Strategy", strategy),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "local_batch_norm", checked: origin?.local_batch_norm }),
      "Let BatchNorm use one replica's micro-batch. This changes the maths.",
    ),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "frontier" }),
      "Also plan for fewer devices, to show time against cost.",
    ),
    h("div.outcome"),
    h("div.actions", h("button.primary", { name: "send" })),
  );
}

/** Show only the fields that apply. A disabled field is neither checked nor sent. */
function adaptForm({ elements }, profiles) {
  const mode = MODES[elements.mode.value];
  const profiled = profiles.some((profile) => profile.id === elements.model.value);
  const applies = {
    file: elements.model.value === FILE,
    seq_len: !profiled,
    precision: !profiled,
    ...Object.fromEntries(SEARCH_FIELDS.map((name) => [name, mode === MODES.plans])),
  };
  for (const [name, shown] of Object.entries(applies)) {
    elements[name].disabled = elements[name].parentElement.hidden = !shown;
  }
  elements.strategy.required = mode === MODES.estimates;
  elements.strategy.nextElementSibling.textContent = mode.hint;
  elements.send.textContent = mode.submit;
}

async function readForm(form, origin) {
  const { mode, file, ...given } = Object.fromEntries(new FormData(form));
  const body = Object.fromEntries(Object.entries(given).filter(([, value]) => value.trim()));
  for (const name of ["batch_size", "seq_len", "time_limit", "steps", "budget"]) body[name] &&= Number(body[name]);
  body.frontier &&= true;
  body.local_batch_norm = "local_batch_norm" in body;
  // A profile refuses any precision, and a file may be one, so the default goes unsaid.
  if (body.precision === "float32") delete body.precision;
  // A cluster from a file is not known to the service by its name.
  if (origin && body.cluster === origin.cluster.name) body.cluster = { ...origin.cluster, runtime: null };
  if (body.runtime && !RUNTIMES.includes(body.runtime)) body.runtime = origin.cluster.runtime;
  if (file) {
    try {
      body.model = JSON.parse(await file.text());
    } catch {
      const message = `${file.name} is not JSON. Choose a Hugging Face config.json, or a profile.`;
      throw Object.assign(new Error(message), { field: "file" });
    }
  }
  return [mode, body];
}

async function submit(form, origin, signal) {
  const { send } = form.elements;
  if (send.ariaDisabled) return;
  const outcome = form.querySelector(".outcome");
  const progress = (text) => fill(outcome, busy(text));
  for (const control of form.elements) control.ariaInvalid = null;
  send.ariaDisabled = "true";
  progress("Sending");
  try {
    const plan = await compute(...(await readForm(form, origin)), progress, signal);
    go(origin && origin.id !== plan.id ? compareAddress([origin.id, plan.id]) : address(`/plans/${plan.id}`));
  } catch (error) {
    fill(outcome, notice("bad", error.message));
    const control = form.elements.namedItem(error.field?.split(".")[0] ?? "");
    if (control) Object.assign(control, { ariaInvalid: "true" }).focus();
  }
  send.ariaDisabled = null;
}

function help(devices) {
  const keys = table(
    "Strategy keys",
    [
      ["Key", ([key]) => h("code", key)],
      ["Meaning", ([, meaning]) => meaning],
    ],
    KEYS,
  );
  const names = h(
    "div.tags",
    devices.map((entry) => h("code", entry.device.name)),
  );
  return h("div.stack", card("Strategy keys", "", keys), card("Devices in the catalogue", "", names));
}
