// An ECharts chart as an element: it follows its size and the theme, and frees itself when it leaves the page.

import { h } from "../dom.js";
import * as echarts from "../vendor/echarts/echarts.esm.min.js";

export { echarts };

/** A canvas cannot read CSS variables, so resolve one through an element. */
export function colour(name) {
  const probe = document.body.appendChild(h("span", { hidden: true, style: { color: `var(--${name})` } }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

class Chart extends HTMLElement {
  #observer = new ResizeObserver(() => this.instance.resize());
  #redraw = () => this.redraw();

  connectedCallback() {
    this.instance = echarts.init(this);
    this.dispatchEvent(new Event("ready"));
    this.redraw();
    this.#observer.observe(this);
    addEventListener("themechange", this.#redraw);
  }

  disconnectedCallback() {
    removeEventListener("themechange", this.#redraw);
    this.#observer.disconnect();
    this.instance.dispose();
  }

  redraw() {
    if (!this.isConnected) return;
    const textStyle = { fontFamily: getComputedStyle(this).fontFamily, color: colour("muted") };
    this.instance.setOption({ animation: false, textStyle, ...this.options() });
  }
}
customElements.define("whale-chart", Chart);

/** `options` is called again for each theme. `label` says in words what the picture shows. */
export function chart(label, height, options) {
  const element = h("whale-chart", { role: "img", "aria-label": label, style: { height: `${height}px` } });
  element.options = options;
  return element;
}

export const grid = (margins) => ({
  left: 4,
  right: 16,
  top: 12,
  bottom: 4,
  // The margins then lie outside the axes' labels, however long those are.
  outerBoundsMode: "same",
  outerBoundsContain: "all",
  ...margins,
});

export function valueAxis(formatter, settings, label) {
  return {
    type: "value",
    axisLabel: { formatter, color: colour("muted"), hideOverlap: true, ...label },
    axisLine: { show: false },
    axisTick: { show: false },
    splitLine: { lineStyle: { color: colour("line") } },
    nameLocation: "middle",
    nameTextStyle: { color: colour("muted") },
    ...settings,
  };
}

export function categoryAxis(data, settings, label) {
  return {
    type: "category",
    data,
    axisLabel: { color: colour("muted"), ...label },
    axisLine: { lineStyle: { color: colour("edge") } },
    axisTick: { show: false },
    ...settings,
  };
}

/** `describe` returns a title and [name, value] rows. They become nodes, as ECharts would parse a string as HTML. */
export function tooltip(trigger, describe, pointer = "shadow") {
  return {
    trigger,
    confine: true,
    transitionDuration: 0,
    axisPointer: { type: pointer },
    backgroundColor: colour("surface"),
    borderColor: colour("edge"),
    formatter(pointed) {
      const [title, ...rows] = describe(Array.isArray(pointed) ? pointed[0] : pointed);
      const lines = rows.map(([name, value]) => h("div", h("span", name), h("b", value)));
      return h("div.tooltip", h("strong", title), lines);
    },
  };
}

export function legend(parts) {
  const swatch = (part) => h(part.line ? "i.dashed" : "i", { style: { color: `var(--${part.colour})` } });
  return h(
    "ul.legend",
    parts.map((part) => h("li", swatch(part), part.name)),
  );
}
