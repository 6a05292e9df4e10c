// How to start a plan.

import { path } from "../api.js";
import { card, cardActions, downloadButton } from "../widgets.js";

export function launchCard(plan) {
  const file = downloadButton("Download plan", path`plans/${plan.id}`, `plan-${plan.id}.json`);
  return card("Launch", "The plan's file holds every decision", cardActions(file));
}
