// The form's cluster: typed, or imported from what nvidia-smi or sinfo printed.

import { post } from "../api.js";
import { fill, h } from "../dom.js";
import { actionButton, bullets, field, notice } from "../widgets.js";
import { clearFaults, fault, showFault } from "./faults.js";

const PRICED_CLUSTER = `name: my-cluster
nodes:
  - device: V100-16GB
    devices: 8
    count: 8
    network: 35 Gbit/s
    price_per_hour: 24.5`;

/** A button that fills a control, as if its text had been typed. */
export function example(control, text, value = text) {
  return h("button.chip", { type: "button", onclick: () => type(control, value) }, text);
}

function type(control, value) {
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  control.focus();
}

export function clusterFields(signal) {
  const cluster = h("textarea", { name: "cluster", "aria-required": "true", wrap: "off", spellcheck: "false" });
  const examples = [["64xH100"], ["8xV100-32GB+8xP100"], ["YAML, with prices", PRICED_CLUSTER]];
  const hint = ["A shorthand or a cluster file's content. Examples: ", examples.map((one) => example(cluster, ...one))];
  return [field("Cluster", cluster, hint), importer(cluster, signal)];
}

/** A plan's cluster holds more than its text can say, such as measured rates, so it is sent whole until it is edited. */
export function readCluster({ cluster }, past) {
  if (!cluster.value.trim())
    throw fault("cluster", "Which devices is this plan for? Name them, as in 8xH100, or import them.");
  return cluster.value.trim() === past?.cluster_text ? past.body.cluster : cluster.value;
}

function importer(cluster, signal) {
  const controls = {
    text: h("textarea.pasted", { name: "import-text", wrap: "off", spellcheck: "false" }),
    nodes: h("input", { name: "import-nodes", type: "number", min: 1, placeholder: "As in the output" }),
    network: h("input", { name: "import-network", placeholder: "100 Gbit/s" }),
    price_per_hour: h("input", { name: "import-price", type: "number", min: 0, step: "any", placeholder: "None" }),
    device: h("input", { name: "import-device", placeholder: "As in the output" }),
  };
  const outcome = h("div.outcome");
  const run = async () => {
    clearFaults(cluster.form);
    fill(outcome);
    const given = Object.entries(controls).filter(([, control]) => control.value.trim());
    const body = Object.fromEntries(
      given.map(([name, { type, value }]) => [name, type === "number" ? Number(value) : value]),
    );
    try {
      if (!body.text) throw fault("text", "Paste what the command printed, and then import it.");
      const imported = await post("clusters/import", signal, body);
      type(cluster, imported.text);
      const said = bullets([...imported.read, ...imported.remarks]);
      fill(outcome, h("div", { role: "status" }, notice("good", "Imported. Check the figures above.", said)));
    } catch (error) {
      showFault(controls[error.field], error.message, outcome);
    }
  };
  const { text, nodes, network, device, price_per_hour: price } = controls;
  return h(
    "details.importer",
    h("summary", "Import a cluster"),
    h(
      "div.stack",
      field("Output of nvidia-smi or sinfo", text, "One node of each kind is enough. nccl-tests' logs give the links."),
      h(
        "div.fields",
        field("Number of nodes", nodes),
        field("Network of a node", network),
        field("Device", device),
        field("Price of a node's hour", price),
      ),
      outcome,
      h("div.actions", actionButton("button", "Import", run)),
    ),
  );
}
