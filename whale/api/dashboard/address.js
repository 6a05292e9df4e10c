// What a page shows lives in the address's fragment, so that any page can be shared and none reaches a log.

export function currentAddress() {
  const fragment = location.hash.slice(1);
  // `#token=...` has no path.
  const [, path, search] = fragment.match(/^(\/[^?]*)?\??(.*)$/s);
  return { path: path ?? "/", query: new URLSearchParams(search) };
}

export function address(path, values = {}) {
  const given = Object.entries(values).filter(([, value]) => value !== "" && value !== null && value !== undefined);
  const search = String(new URLSearchParams(given)).replaceAll("%2C", ",");
  return `#${path}${search && "?"}${search}`;
}

/** Record a page's state without drawing the page again, or adding a step to the Back button. */
export function remember(values) {
  const { path, query } = currentAddress();
  history.replaceState(history.state, "", address(path, { ...Object.fromEntries(query), ...values }));
}

export function go(fragment) {
  location.hash = fragment;
}

/** Draw the page again from what the service now has. */
export const reload = () => dispatchEvent(new HashChangeEvent("hashchange"));

export const MOST_COMPARED = 4;

/** The first plan is the baseline. */
export function compareAddress(ids) {
  return address("/compare", { plans: ids.join(",") });
}
