// Say what is wrong with a form, beside the field at fault.

import { notice } from "../widgets.js";

export const fault = (field, message) => Object.assign(new Error(message), { field });

export function clearFaults(form) {
  for (const control of form.elements) control.ariaInvalid = null;
  for (const message of form.querySelectorAll(".fault")) message.remove();
}

/** Where no visible control is at fault, the message goes at the end of `elsewhere`. */
export function showFault(control, message, elsewhere) {
  const element = notice("bad", message);
  element.classList.add("fault");
  if (!control?.checkVisibility?.()) return elsewhere.append(element);
  // A field in a row is too narrow for a message.
  (control.closest(".fields") ?? control.closest(".field, .check")).after(element);
  control.ariaInvalid = "true";
  control.focus({ preventScroll: true });
  element.scrollIntoView({ block: "center" });
}
