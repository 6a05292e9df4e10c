// The jobs, kept up to date.

import { address } from "../address.js";
import { poll } from "../api.js";
import { h } from "../dom.js";
import { count, duration, plural, seconds } from "../format.js";
import { Listing } from "../listing.js";
import { badge, choice, empty, heading, meter, notice, table, when } from "../widgets.js";

const STATUSES = {
  queued: ["Queued", "copy"],
  running: ["Running", "accent"],
  succeeded: ["Succeeded", "good"],
  failed: ["Failed", "bad"],
  cancelled: ["Cancelled", "warn"],
};
const ATTEMPT_STATUSES = { ...STATUSES, interrupted: ["Interrupted", "warn"] };

export const isActive = (job) => job.status === "queued" || job.status === "running";

/** Of a job, or of one of its attempts. */
export function statusBadge(job) {
  const [name, kind] = ATTEMPT_STATUSES[job.status];
  return badge(kind, isActive(job) && job.cancel_requested ? "Stopping" : name);
}

export const stepsOf = (job) => count(job.steps_done) + (job.steps_total ? ` of ${count(job.steps_total)}` : "");

export function lossOf(job) {
  return job.loss?.toPrecision(4) ?? (job.steps_done ? "Not finite" : "–");
}

export const stepTimeOf = (value) => (value === null ? "–" : seconds(value));

export const runTimeOf = ({ run_time_s: time }) => (time === null ? "–" : duration(time));

export const attemptsOf = (job) => job.attempt_count > 1 && `In ${plural(job.attempt_count, "attempt")}`;

/** A notice for `poll` to fill while the service is away. */
export function troubleNotice() {
  const element = notice("warn");
  Object.assign(element, { hidden: true, role: "status" });
  const report = (error) => {
    element.hidden = !error;
    element.textContent = error?.status === 0 ? "The service does not answer. This page keeps trying." : error?.message;
  };
  return [element, report];
}

const COLUMNS = [
  ["Job", (job) => [h("a.strong", { href: address(`/jobs/${job.id}`) }, job.name), h("small.id", job.id)]],
  ["Status", (job) => [statusBadge(job), isActive(job) && h("small", job.progress)]],
  ["Steps>", (job) => [stepsOf(job), job.steps_total > 0 && meter(job.steps_done / job.steps_total)]],
  ["Loss>", lossOf],
  ["Predicted step>", (job) => stepTimeOf(job.predicted_step_time_s)],
  ["Measured step>", (job) => stepTimeOf(job.measured_step_time_s)],
  ["Run time>", (job) => [runTimeOf(job), h("small", attemptsOf(job))]],
  ["Submitted>", (job) => when(job.created_at)],
];

export async function jobsView(context) {
  const listing = new Listing("jobs", { status: "" }, context, ({ items }) => {
    if (items.length) return table("Jobs", COLUMNS, items);
    if (listing.filters.status) return empty(`No job is ${listing.filters.status}`, "Choose All to see the others.");
    const command = h("code.command", "whale submit model.py:build --data model.py:dataset --steps 100");
    return empty("No jobs yet", "Submit one from the folder that holds your model. It then appears here.", command);
  });
  await listing.load();
  const names = { "": "All", ...Object.fromEntries(Object.entries(STATUSES).map(([key, [name]]) => [key, name])) };
  const filter = choice("status", "Status", names, listing.filters.status, (status) => listing.change({ status }));
  const [trouble, report] = troubleNotice();
  poll(() => listing.load(), 2000, report, context.signal);
  return [
    heading("Jobs", "Training runs on the service's machine."),
    trouble,
    h("div.card", h("div.toolbar", filter), listing.element),
  ];
}
