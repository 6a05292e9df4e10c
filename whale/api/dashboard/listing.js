// A paged list of one of the API's collections, whose filters and page stay in the address.

import { remember } from "./address.js";
import { get } from "./api.js";
import { debounced, h } from "./dom.js";
import { count } from "./format.js";
import { notice, refill } from "./widgets.js";

const PAGE = 25;

export class Listing {
  element = h("div");
  #asked = 0;

  /** `filters` holds the route's parameters with their defaults, and `draw` turns a page into nodes. */
  constructor(route, filters, { query, signal }, draw) {
    Object.assign(this, { route, signal, draw });
    this.filters = Object.fromEntries(Object.entries(filters).map(([key, value]) => [key, query.get(key) ?? value]));
    this.offset = Math.max(0, Number.parseInt(query.get("offset"), 10) || 0);
  }

  async load() {
    const asked = ++this.#asked;
    const given = Object.entries({ ...this.filters, limit: PAGE, offset: this.offset }).filter(([, value]) => value);
    const page = await get(`${this.route}?${new URLSearchParams(given)}`, this.signal);
    // Answers can overtake each other while someone types.
    if (asked !== this.#asked) return;
    if (this.offset && !page.items.length) return this.change({});
    this.page = page;
    refill(this.element, this.draw(page), page.total > PAGE && this.#pager(page));
  }

  async change(filters, offset = 0) {
    if (this.signal.aborted) return;
    Object.assign(this.filters, filters);
    this.offset = offset;
    remember({ ...this.filters, offset: offset || null });
    await this.load().catch((error) => refill(this.element, notice("bad", error.message)));
  }

  searchBox(label, placeholder) {
    const oninput = debounced(({ target }) => this.change({ q: target.value.trim() }));
    return h("input", { type: "search", "aria-label": label, placeholder, value: this.filters.q, oninput });
  }

  #pager({ offset, items, total }) {
    const turn = (text, to, possible) => {
      const onclick = () => possible && this.change({}, Math.max(0, to));
      return h("button.small", { "data-key": text, "aria-disabled": !possible && "true", onclick }, text);
    };
    return h(
      "div.pager",
      h("span.muted", `${count(offset + 1)}–${count(offset + items.length)} of ${count(total)}`),
      turn("Previous", offset - PAGE, offset > 0),
      turn("Next", offset + PAGE, offset + PAGE < total),
    );
  }
}
