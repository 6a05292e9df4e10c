// The form's model: a preset, a stored profile, a model on the hub, a pasted config or a file.

import { h } from "../dom.js";
import { count, dotted, parameters } from "../format.js";
import { field } from "../widgets.js";
import { fault } from "./faults.js";

// Each has a control of the same name.
const OWN = {
  hub: "A model on the Hugging Face hub",
  config: "A config.json, pasted",
  file: "A config.json or a profile, from a file",
};
const HUB = "hf://";

export function modelFields(presets, profiles) {
  const group = (label, entries) =>
    entries.length > 0 &&
    h(
      "optgroup",
      { label },
      entries.map(([value, text]) => h("option", { value }, text)),
    );
  const stored = profiles.map(({ id, label, name, precision, ...profile }) => [
    id,
    dotted(label ?? name, parameters(profile.parameters), precision, id.slice(0, 6)),
  ]);
  const named = presets.map((name) => [name, name]);
  const groups = [group("Presets", named), group("Stored profiles", stored), group("Your own", Object.entries(OWN))];
  const hub = h("input.code", { name: "hub", required: true, placeholder: "Qwen/Qwen3-8B", spellcheck: "false" });
  return [
    field("Model", h("select", { name: "model" }, groups)),
    field("Name on the hub", hub, "A public model. The service reads only its config."),
    field("Config", h("textarea", { name: "config", required: true, spellcheck: "false" })),
    field("File", h("input", { name: "file", type: "file", accept: ".json", required: true }), [
      "For a Keras model of your own, choose its profile: ",
      h("code", "whale profile model.py:build -o profile.json"),
    ]),
  ];
}

/** The controls' values for a request's `model`. */
export function modelValues(model) {
  if (typeof model !== "string") return { model: "config", config: JSON.stringify(model, null, 2) };
  return model.startsWith(HUB) ? { model: "hub", hub: model.slice(HUB.length) } : { model };
}

/** Which of the controls apply. */
export const modelControls = ({ model }) =>
  Object.fromEntries(Object.keys(OWN).map((name) => [name, name === model.value]));

/** The control that holds the model now. */
export const modelControl = (elements) => elements[elements.model.value in OWN ? elements.model.value : "model"];

export function modelHint(profile) {
  if (!profile) return "";
  const { precision, seq_len: length, fixed_batch_size: batch } = profile;
  const kept = [precision, length && `length ${count(length)}`, batch && `batch ${count(batch)}`].filter(Boolean);
  return `A profile keeps what it was made with: ${kept.join(", ")}. To change that, choose a preset or a config.`;
}

export async function readModel({ model, hub, config, file }) {
  if (model.value === "hub") return HUB + hub.value.trim().replace(/^hf:\/\/|^https:\/\/huggingface\.co\//, "");
  if (!(model.value in OWN)) return model.value;
  const [name, text] =
    model.value === "file" ? [file.files[0].name, await file.files[0].text()] : ["The text", config.value];
  try {
    return JSON.parse(text);
  } catch (error) {
    throw fault("model", `${name} is not JSON (${error.message}). Give a Hugging Face config.json, or a profile.`);
  }
}
