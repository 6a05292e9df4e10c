// The form's other fields. The service describes them, so a new one appears here without an edit.

import { h } from "../dom.js";
import { field } from "../widgets.js";

// Fields that have a control of their own, or none.
const NOT_OPTIONS = ["model", "cluster", "strategy", "plan"];

const isNumber = (option) => option.type === "integer" || option.type === "number";
const isFlag = (option) => option.type === "boolean";

/** `runtime` is that of the plan to start from, which may have come from a file. */
export function optionsOf({ fields, runtimes }, runtime) {
  const choices = runtime?.name ? [...runtimes, runtime.name] : runtimes;
  return fields
    .filter(({ name }) => !NOT_OPTIONS.includes(name))
    .map((option) => (option.name === "runtime" ? { ...option, choices } : option));
}

function controlOf(option) {
  const { name, blank, choices } = option;
  if (choices) {
    const unset = option.default === null && h("option", { value: "" }, blank || "The default");
    const items = choices.map((value) => h("option", { value, selected: value === option.default }, value));
    return h("select", { name }, unset, items);
  }
  const number = isNumber(option) && { type: "number", min: option.minimum, step: option.type === "number" && "any" };
  return h("input", { name, value: option.default, placeholder: blank, ...number });
}

export function optionFields(options) {
  const checkbox = ({ name, label, hint, default: checked }) =>
    h("label.check", h("input", { type: "checkbox", name, checked }), h("span", label, h("small", hint)));
  const fields = options.filter((one) => !isFlag(one)).map((one) => field(one.label, controlOf(one), one.hint));
  return [h("div.fields", fields), options.filter(isFlag).map(checkbox)];
}

/** Those that apply and are not blank. */
export function readOptions(elements, options) {
  const read = (option) => {
    const { checked, value } = elements[option.name];
    if (isFlag(option)) return checked;
    if (!value.trim()) return null;
    return isNumber(option) ? Number(value) : value.trim();
  };
  const entries = options.filter(({ name }) => !elements[name].disabled).map((option) => [option.name, read(option)]);
  return Object.fromEntries(entries.filter(([, value]) => value !== null));
}
