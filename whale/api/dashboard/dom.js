// Every element is built here from nodes and strings, so no name that a user chose is ever parsed as markup.

/** `h("td.number", {title, onclick}, ...children)`. The attributes are optional; null and false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** Replace an element's children. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) element.append(child);
  }
  return element;
}

/** Wait, unless the page is left first: that rejects, and so ends the loop that was polling. */
export function pause(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(() => (signal?.aborted ? reject(signal.reason) : resolve()), milliseconds);
  });
}

/**
 * Make an element's children those of `fresh`. Whatever holds a scrolling table stays in the page, since a new node
 * would be scrolled back to its start.
 */
export function update(element, fresh) {
  const holdsScroll = (node) => node.matches?.(".scroll, :has(.scroll)");
  const [old, wanted] = [[...element.childNodes], [...fresh.childNodes]];
  wanted.forEach((node, index) => {
    const there = old[index];
    if (!there) element.append(node);
    else if (holdsScroll(there) && there.cloneNode().isEqualNode(node.cloneNode())) update(there, node);
    else there.replaceWith(node);
  });
  for (const node of old.slice(wanted.length)) node.remove();
}

/** A listener that acts once the typing pauses. */
export function debounced(action) {
  let timer;
  return (event) => {
    clearTimeout(timer);
    timer = setTimeout(action, 150, event);
  };
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers offer that only on HTTPS and localhost, and a team's service is often on plain HTTP.
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", put);
  if (!isCopied) throw new Error("The browser refused to copy. Select the text, and copy it yourself.");
}

export function saveFile(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  // The browser reads the address after the click returns.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

let toastTimer;

/** A passing message, which screen readers announce too. */
export function toast(message) {
  const element = document.getElementById("toast");
  element.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), 6000);
}
