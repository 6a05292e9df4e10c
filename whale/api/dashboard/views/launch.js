// The command that starts a plan on its stack.

import { get, path } from "../api.js";
import { debounced, fill, h } from "../dom.js";
import { plural } from "../format.js";
import { bullets, card, cardActions, choice, copyButton, downloadButton, field, notice } from "../widgets.js";

const SCRIPTS = { command: "Command", slurm: "Slurm script" };
// What a plan does not say. Whale's own command names a model, and another stack's a tokenizer.
const PLACES = { model: "Model", data: "Data", tokenizer: "Tokenizer", checkpoint_dir: "Checkpoint folder" };

/** `first` is the service's answer with no place given. */
export function launchCard(id, first, signal) {
  const file = cardActions(downloadButton("Download plan", path`plans/${id}`, `plan-${id}.json`));
  if (!first.recipe) return card("Launch", "This plan has no command", file, h("p", first.refusal));
  const { stack, version, nodes, devices_per_node: devices } = first.recipe;
  let [latest, script, asked] = [first, "command", 0];
  const [text, remarks] = [h("pre.script", { tabindex: 0, role: "region", "aria-label": "Script" }), h("div.muted")];
  const copy = copyButton("button.primary", "Copy", () => text.textContent, "Script copied.");
  const show = () => {
    const { recipe, refusal } = latest;
    text.hidden = copy.hidden = !recipe;
    text.textContent = recipe?.[script];
    fill(remarks, recipe ? bullets(recipe.notes) : notice("bad", refusal));
  };
  const unused = stack === "Whale" ? "tokenizer" : "model";
  const inputs = Object.keys(PLACES)
    .filter((name) => name !== unused)
    .map((name) => h("input.code", { name, spellcheck: "false" }));
  const refresh = async () => {
    const turn = ++asked;
    const given = new URLSearchParams(
      inputs.map(({ name, value }) => [name, value.trim()]).filter(([, value]) => value),
    );
    const answer = await get(`${path`plans/${id}/launch`}?${given}`, signal).catch((error) => ({
      refusal: error.message,
    }));
    // Answers can overtake each other while someone types.
    if (turn !== asked) return;
    latest = answer;
    show();
  };
  const kinds = choice("script", "Kind of script", SCRIPTS, script, (chosen) => {
    script = chosen;
    show();
  });
  show();
  const places = h(
    "div.fields.wide",
    { oninput: debounced(refresh) },
    inputs.map((input) => field(PLACES[input.name], input)),
  );
  const about = `${stack} ${version}, on ${plural(nodes, "node")} of ${plural(devices, "device")}`;
  return card("Launch", about, file, places, h("div.toolbar", kinds, copy), text, remarks);
}
