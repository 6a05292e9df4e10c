// The parts that pages share.

import { address, go, reload } from "./address.js";
import { download, patch, remove } from "./api.js";
import { copyText, fill, h, toast, update } from "./dom.js";
import { ago, percent } from "./format.js";

export function heading(title, subtitle, ...actions) {
  return h("div.heading", h("div", h("h1", title), subtitle && h("p.muted", subtitle)), h("div.actions", actions));
}

/** Buttons among the content, made with `cardActions`, go in the header. */
export function card(title, subtitle, ...content) {
  const actions = content.filter((part) => part?.matches?.(".card-actions"));
  const header = h("header", h("h2", title), subtitle && h("p", subtitle), actions);
  const rest = content.filter((part) => !actions.includes(part));
  return h("section.card", { "aria-label": title }, header, rest);
}

export const cardActions = (...buttons) => h("div.actions.card-actions", buttons);

export function bullets(lines) {
  const items = lines.map((line) => h("li", line));
  return h("ul.prose", items);
}

/** A control with its label and its hint. */
export function field(label, control, hint) {
  const { name } = control;
  control.id = `field-${name}`;
  control.setAttribute("aria-describedby", `hint-${name}`);
  return h("div.field", h("label", { for: control.id }, label), control, h("small", { id: `hint-${name}` }, hint));
}

export const stat = (name, value, detail) => h("div.stat", h("dt", name), h("dd", h("b", value), h("small", detail)));

export const badge = (kind, text) => h(`span.badge.${kind}`, text);

export const notice = (kind, ...content) => h(`div.notice.${kind}`, { role: kind === "bad" && "alert" }, content);

export const notes = (lines) => lines.length > 0 && notice("warn", lines.length > 1 ? bullets(lines) : lines[0]);

export const busy = (text) => h("div.busy", { role: "status" }, h("span.spinner"), text);

export const when = (time) => h("time", { datetime: time, title: new Date(time).toLocaleString() }, ago(time));

const emptyState =
  (level) =>
  (title, text, ...actions) =>
    h("div.empty", h(level, title), h("p.muted", text), h("div.actions", actions));

export const empty = emptyState("h2");
export const emptyPage = emptyState("h1");

/** A share of a whole as a bar. It repeats a number that stands beside it, so screen readers skip it. */
export function meter(share, kind = "accent") {
  const bar = h("i", { style: { width: `${Math.min(100, share * 100)}%`, background: `var(--${kind})` } });
  return h("span.meter", { "aria-hidden": "true", title: percent(share) }, bar);
}

/** Each column is [header, cell(row, index)]. A header that ends in > is a number's, and aligns right. */
export function table(label, columns, rows) {
  const kind = (header) => (header.endsWith(">") ? ".number" : "");
  const headers = columns.map(([header]) => h(`th${kind(header)}`, { scope: "col" }, header.replace(/>$/, "")));
  const line = (row, index) =>
    h(
      "tr",
      columns.map(([header, cell]) => h(`td${kind(header)}`, cell(row, index))),
    );
  // The tab stop lets the keyboard scroll a table that overflows.
  return h(
    "div.scroll",
    { tabindex: 0, "data-key": label },
    h("table", { "aria-label": label }, h("thead", h("tr", headers)), h("tbody", rows.map(line))),
  );
}

/** Radio buttons as one control. `options` maps each value to its name. */
export function choice(name, label, options, chosen, onChoose) {
  const option = ([value, text]) => {
    const input = h("input", {
      type: "radio",
      name,
      value,
      checked: value === chosen,
      onchange: () => onChoose?.(value),
    });
    return h("label", input, text);
  };
  return h("div.choice", { role: "radiogroup", "aria-label": label }, Object.entries(options).map(option));
}

/** A button that runs one action at a time, and says when it fails. Disabling it would drop the keyboard's focus. */
export function actionButton(selector, text, action) {
  const button = h(selector, { type: "button" }, text);
  button.addEventListener("click", async () => {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    await action().catch((error) => error.name === "AbortError" || toast(error.message));
    button.ariaDisabled = null;
  });
  return button;
}

/** A plain link cannot carry the token. */
export const downloadButton = (text, route, name) => actionButton("button", text, () => download(route, name));

/** Once `question` is confirmed, delete what `route` names, and go to the page `list`. */
export function deleteButton(text, question, route, list) {
  return actionButton("button.danger", text, async () => {
    if (!confirm(`${question} This cannot be undone.`)) return;
    await remove(route);
    go(address(list));
  });
}

/** `read` returns the text, and `done` says what was copied. */
export function copyButton(selector, text, read, done) {
  return actionButton(selector, text, () => copyText(read()).then(() => toast(done)));
}

export const copyLinkButton = () =>
  copyButton("button", "Copy link", () => location.href, "Link copied. It holds no token.");

/** Ask for a new label for the plan or the profile at `route`. */
export function renameButton(route, label) {
  const open = () => {
    const input = h("input", { name: "label", value: label, maxlength: 100, autocomplete: "off" });
    const outcome = h("div.outcome");
    const onsubmit = (event) => {
      event.preventDefault();
      patch(route, { label: input.value }).then(reload, (error) => fill(outcome, notice("bad", error.message)));
    };
    const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
    const name = field("Name", input, "Lists show it, and searches find it. Leave it empty to remove it.");
    const form = h("form.stack", { onsubmit }, name, outcome, h("div.actions", h("button.primary", "Save"), cancel));
    const dialog = h("dialog", { "aria-label": "Rename", onclose: () => dialog.remove() }, form);
    document.querySelector("main").appendChild(dialog).showModal();
  };
  return h("button", { onclick: open }, "Rename");
}

/** Replace what an element shows. If the focus was inside, it moves to the same link or button in the new content. */
export function refill(element, ...children) {
  const active = element.contains(document.activeElement) && document.activeElement;
  const identity = (control) => control.dataset.key ?? control.getAttribute("href");
  const fresh = fill(element.cloneNode(), children);
  // Most polls change nothing, and new nodes would cost the reader a selection or a scroll position.
  if (fresh.isEqualNode(element)) return;
  update(element, fresh);
  if (!active || !identity(active)) return;
  const controls = [...element.querySelectorAll("a, [data-key]")];
  controls.find((control) => identity(control) === identity(active))?.focus({ preventScroll: true });
}
