// Numbers in the command line's units: sizes are binary (GiB), rates and counts decimal.

const written = (value, options) => value.toLocaleString("en-US", { roundingMode: "halfEven", ...options });

const digits = (value, most = 3) => written(value, { maximumSignificantDigits: most });

const decimals = (value, places) => written(value, { minimumFractionDigits: places, maximumFractionDigits: places });

export const count = (value) => Math.round(value).toLocaleString("en-US");

export const plural = (value, noun, nouns = `${noun}s`) => `${count(value)} ${value === 1 ? noun : nouns}`;

export const figure = (value) => (Math.abs(value) >= 1000 ? count(value) : digits(value));

export const money = (value) => (value >= 0.995 ? decimals(value, 2) : figure(value));

export function seconds(value, most = 3) {
  // A part of the step that is found by subtraction can be left with rounding error.
  if (value < 1e-9) return "0 ms";
  if (value < 0.9995) return `${digits(value * 1e3, most)} ms`;
  return value < 999 ? `${digits(value, most)} s` : `${count(value)} s`;
}

export function timeUnit(value) {
  const units = [
    { below: 0.9995, scale: 1e-3, name: "ms" },
    { below: 999, scale: 1, name: "s" },
    { below: 7200, scale: 60, name: "min" },
    { below: 172_800, scale: 3600, name: "h" },
    { below: Infinity, scale: 86_400, name: "days" },
  ];
  return units.find((unit) => value < unit.below);
}

/** A predicted time of any length, in one unit. */
export function span(value) {
  const { scale, name } = timeUnit(value);
  return `${name === "days" ? decimals(value / scale, 1) : digits(value / scale)} ${name}`;
}

/** A time by the clock. */
export function duration(value) {
  const whole = Math.max(0, Math.round(value));
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function sizeUnit(bytes) {
  const power = [3, 2, 1].find((candidate) => bytes >= 1024 ** candidate) ?? 0;
  return { scale: 1024 ** power, name: ["B", "KiB", "MiB", "GiB"][power] };
}

export function size(bytes) {
  const unit = sizeUnit(bytes);
  const scaled = bytes / unit.scale;
  return `${scaled >= 1000 ? count(scaled) : digits(scaled, 4)} ${unit.name}`;
}

export function amount(value, unit = "") {
  const power = [6, 5, 4, 3, 2, 1].find((candidate) => value >= 999.5 * 1000 ** (candidate - 1)) ?? 0;
  return `${digits(value / 1000 ** power)} ${" kMGTPE"[power].trim()}${unit}`.trim();
}

/** Models are known as 175B, not as 175 G. */
export const parameters = (value) =>
  value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export const tenths = (share) => `${decimals(share * 100, 1)}%`;

export const percent = (share) => `${share > 0 && share < 0.095 ? (share * 100).toFixed(1) : count(share * 100)}%`;

/** A value against a reference: "+12%" or "−40%", and "2.8×" or "1/400" where a percentage says little. */
export function change(value, reference) {
  const ratio = value / reference;
  if (ratio >= 2) return `${figure(ratio)}×`;
  if (ratio > 1e-6 && ratio < 0.02) return `1/${count(1 / ratio)}`;
  return `${ratio < 1 ? "−" : "+"}${percent(Math.abs(ratio - 1))}`;
}

export const hardware = (group) => `${plural(group.count, "node")} of ${group.devices} × ${group.device.name}`;

/** The parts that are there, on one line. */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** What a plan or its row in a list was priced with. */
export function settings({ precision, runtime, attention, lora }) {
  return dotted(precision, runtime, attention && `${attention} attention`, lora && `LoRA ${lora}`);
}

/** What a plan in a list was asked for. */
export function aimOf({ aim, searched }) {
  const { minimize = "time", steps, tokens, mtbf_s: mtbf, deadline_s: deadline, budget, frontier } = aim ?? {};
  return dotted(
    searched ? `Least ${minimize}` : "As given",
    tokens ? `${parameters(tokens)} tokens` : steps && plural(steps, "step"),
    mtbf && `a failure every ${span(mtbf)}`,
    deadline && `within ${span(deadline)}`,
    budget && `budget ${money(budget)}`,
    frontier && "with a frontier",
  );
}

/** Spaces let a long strategy wrap. */
export const strategy = (text) => text.replace(/,\s*/g, ", ");

/** [0, 1, 2, 8] is "0–2, 8". */
export function ranges(numbers) {
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  const said = runs.map(([first, last]) => (first === last ? `${first}` : `${first}–${last}`));
  return said.length > 4 ? `${said.slice(0, 3).join(", ")}, …, ${said.at(-1)}` : said.join(", ");
}

export function ago(timestamp) {
  const minutes = (Date.now() - new Date(timestamp)) / 60_000;
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${Math.floor(minutes)} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(timestamp).toLocaleDateString(undefined, { dateStyle: "medium" });
}
