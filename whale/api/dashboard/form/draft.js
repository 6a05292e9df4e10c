// What has been typed stays with its entry in the browser's history, so Back, Forward and a reload keep it.

// A profile can be too large for the history, so files stay here, and last until a reload.
const files = new Map();

export function keepDraft(form) {
  const key = history.state?.key ?? Math.random();
  const values = {};
  for (const control of form.elements) {
    if (control.type === "file") files.set(key, [...control.files]);
    else if (control.type === "checkbox") values[control.name] = control.checked;
    else if (control.name && (control.type !== "radio" || control.checked)) values[control.name] = control.value;
  }
  history.replaceState({ key, values }, "");
}

export function restoreDraft(form) {
  if (!history.state?.values) return;
  setValues(form, history.state.values);
  const chosen = new DataTransfer();
  for (const file of files.get(history.state.key) ?? []) chosen.items.add(file);
  form.elements.file.files = chosen.files;
}

export function setValues(form, values) {
  for (const [name, value] of Object.entries(values)) {
    const control = form.elements.namedItem(name);
    if (control) control[control.type === "checkbox" ? "checked" : "value"] = value ?? "";
  }
}
