// The stored profiles, and one model's heaviest layers and ops.

import { address, remember } from "../address.js";
import { get, path } from "../api.js";
import { h } from "../dom.js";
import { amount, count, dotted, parameters, size } from "../format.js";
import { Listing } from "../listing.js";
import {
  choice,
  deleteButton,
  downloadButton,
  empty,
  heading,
  meter,
  renameButton,
  stat,
  table,
  when,
} from "../widgets.js";

const MEASURES = {
  flops: { name: "Forward FLOPs", format: amount },
  backward_flops: { name: "Backward FLOPs", format: amount },
  bytes: { name: "Traffic", format: size },
  parameters: { name: "Parameters", format: count },
};

export async function modelsView(context) {
  const link = (profile) => h("a.strong", { href: address(`/models/${profile.id}`) }, profile.label ?? profile.name);
  const columns = [
    ["Model", (profile) => [link(profile), profile.label && h("small", profile.name), h("small.id", profile.id)]],
    ["Precision", (profile) => profile.precision ?? "Unknown"],
    ["Parameters>", (profile) => parameters(profile.parameters)],
    ["Forward pass of a sample>", (profile) => amount(profile.flops_per_sample, "FLOP")],
    ["Sequence length>", (profile) => (profile.seq_len ? count(profile.seq_len) : "None")],
    ["Batch>", (profile) => (profile.fixed_batch_size ? `Only ${count(profile.fixed_batch_size)}` : "Any")],
    ["Ops>", (profile) => count(profile.ops)],
    ["Profiled>", (profile) => when(profile.created_at)],
  ];
  const listing = new Listing("profiles", { q: "" }, context, ({ items }) => {
    if (items.length) return table("Models", columns, items);
    if (listing.filters.q) return empty("No model matches", "Search by a model's name or id.");
    const start = h("a.button.primary", { href: address("/new") }, "New plan");
    return empty("No models yet", "A model is profiled and listed here when it is first planned.", start);
  });
  await listing.load();
  return [
    heading("Models", "Each profile holds a model's ops, with their FLOPs, bytes and shapes."),
    h("div.card", h("div.toolbar", listing.searchBox("Search models", "Search by name or id")), listing.element),
  ];
}

const GRAINS = { layers: "Layers", ops: "Ops" };

export async function modelView(context) {
  const { id, query, signal } = context;
  const route = path`profiles/${id}`;
  let grain = Object.hasOwn(GRAINS, query.get("by")) ? query.get("by") : "layers";
  const listing = new Listing(`${route}/${grain}`, { sort: "flops" }, context, ({ items }) =>
    table(GRAINS[grain], [...COLUMNS[grain], ...measures(items, listing.filters.sort)], items),
  );
  const [profile] = await Promise.all([get(route, signal), listing.load()]);
  const names = Object.fromEntries(Object.entries(MEASURES).map(([key, measure]) => [key, measure.name]));
  const order = choice("sort", "Heaviest by", names, listing.filters.sort, (sort) => listing.change({ sort }));
  const by = choice("by", "Totals for", GRAINS, grain, (chosen) => {
    grain = chosen;
    listing.route = `${route}/${grain}`;
    remember({ by: grain });
    listing.change({});
  });
  const { label, fixed_batch_size: batch } = profile;
  const title = h("h2", `The heaviest, for ${batch ? `a batch of ${count(batch)}` : "one sample"}`);
  return [
    heading(
      label ?? profile.name,
      [`${dotted(label && profile.name, profile.precision, "profile")} `, h("span.id", id)],
      h("a.button.primary", { href: address("/new", { model: id }) }, "Plan this model"),
      downloadButton("Download profile", `${route}/document`, `profile-${id}.json`),
      renameButton(route, label),
      deleteButton("Delete profile", "Delete this profile?", route, "/models"),
    ),
    stats(profile),
    h("section.card", h("div.toolbar", title, h("div.actions", by, order)), listing.element),
  ];
}

function stats(profile) {
  const { seq_len: length, fixed_batch_size: batch } = profile;
  const weights = `${count(profile.parameters)}, of which ${count(profile.trainable_parameters)} are trainable`;
  return h(
    "dl.stats",
    stat("Parameters", parameters(profile.parameters), weights),
    stat("Forward pass of a sample", amount(profile.flops_per_sample, "FLOP"), "In matrix products and convolutions"),
    stat("Ops", count(profile.ops), length ? `At a length of ${count(length)}` : ""),
    batch && stat("Fixed batch", count(batch), "The model does not scale with its batch"),
  );
}

const layerOf = (row) => h("code", { title: row.name }, row.layer || "(between layers)");
const shapes = (list) => list.map((shape) => `[${shape.join(", ")}]`).join(" ");

const COLUMNS = {
  layers: [
    ["Layer", layerOf],
    ["Ops>", (layer) => count(layer.ops)],
  ],
  ops: [
    ["Layer", (op) => [layerOf(op), h("small", op.type)]],
    ["Shapes", (op) => [h("small.id", shapes(op.input_shapes)), h("small.id", `→ ${shapes(op.output_shapes)}`)]],
  ],
};

function measures(rows, sort) {
  return Object.entries(MEASURES).map(([key, { name, format }]) => {
    const most = Math.max(1, ...rows.map((row) => row[key]));
    return [
      `${name}>`,
      (row) => (key === sort ? [h("b", format(row[key])), meter(row[key] / most)] : format(row[key])),
    ];
  });
}
