// One job, followed live: its state, its attempts, its loss and metrics, predicted beside measured, and its log.

import { address, reload } from "../address.js";
import { get, path, poll, post } from "../api.js";
import { lossChart, speedChart } from "../charts/steps.js";
import { fill, h } from "../dom.js";
import { change, count, dotted, figure, size, strategy } from "../format.js";
import {
  actionButton,
  card,
  deleteButton,
  downloadButton,
  heading,
  meter,
  notice,
  refill,
  stat,
  table,
  when,
} from "../widgets.js";
import { jobEpochs } from "./job-epochs.js";
import { jobLog } from "./job-log.js";
import { attemptsOf, isActive, lossOf, runTimeOf, statusBadge, stepsOf, stepTimeOf, troubleNotice } from "./jobs.js";

export async function jobView({ id, signal }) {
  let job = await get(path`jobs/${id}`, signal);
  const steps = [];
  const [loss, speed] = [lossChart(steps), speedChart(steps, () => job.predicted_step_time_s)];
  const charts = h(
    "div.split",
    card("Loss", "", loss),
    card("Step time", "Logarithmic; the first steps warm up", speed),
  );
  const [log, epochs] = [jobLog(id, signal), jobEpochs()];
  const state = h("span", { role: "status" });
  const [summary, attempts, devices] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const controls = jobControls(id, (changed) => ((job = changed), draw()), signal);
  const draw = () => {
    if (state.textContent !== statusBadge(job).textContent) fill(state, statusBadge(job));
    controls.update(job);
    refill(summary, summaryOf(job));
    refill(attempts, (job.attempts.length > 1 || job.attempts[0]?.status === "interrupted") && attemptsCard(job));
    epochs.show(job.epochs);
    refill(devices, job.devices.length > 0 && devicesOf(job));
    charts.hidden = !steps.length;
  };
  const readSteps = reader(path`jobs/${id}/steps`, signal, ({ items }) => items.forEach((step) => steps.push(step)));
  const readLog = reader(path`jobs/${id}/logs`, signal, log.add);
  const refresh = async () => {
    const known = steps.length;
    const done = await Promise.all([readSteps(), readLog()]);
    // Read last, so that the job is in its final state once both say that nothing follows.
    job = await get(path`jobs/${id}`, signal);
    draw();
    if (steps.length > known) for (const [, chart] of [loss, speed]) chart.redraw();
    return done.every(Boolean);
  };
  const [trouble, report] = troubleNotice();
  draw();
  poll(refresh, 1000, report, signal);
  const subtitle = [state, " ", h("span.id", id), " · submitted ", when(job.created_at)];
  const top = heading(job.name, subtitle, controls.buttons);
  return [top, trouble, summary, attempts, charts, epochs.element, log.element, devices];
}

/** Returns a function that reads whatever is new, and says whether the end has come. */
function reader(route, signal, take) {
  let after = 0;
  let reading = null;
  const read = async () => {
    for (;;) {
      const part = await get(`${route}?after=${after}`, signal);
      take(part);
      const advanced = part.next !== after;
      after = part.next;
      // A short part means that this has caught up; a fast job would otherwise keep it reading for ever.
      if (part.done || !advanced || (part.items ?? part.text).length < 1000) return part.done;
    }
  };
  // When the other reader fails, this one may still be at work as the next round starts.
  return () => (reading ??= read().finally(() => (reading = null)));
}

const canRetry = (job) => job.status === "failed" || job.status === "cancelled";

function jobControls(id, onChange, signal) {
  const cancel = actionButton("button.danger", "Cancel job", async () => {
    if (confirm("Cancel this job? You can retry it later.")) onChange(await post(path`jobs/${id}/cancel`, signal));
  });
  // The steps after its checkpoint are trained again, so the charts start anew.
  const retry = actionButton("button.primary", "Retry job", () => post(path`jobs/${id}/retry`, signal).then(reload));
  const checkpoint = downloadButton("Download checkpoint", path`jobs/${id}/checkpoint`, `${id}-checkpoint.tar`);
  const logs = downloadButton("Download TensorBoard logs", path`jobs/${id}/log-dir`, `${id}-logs.tar`);
  const question = "Delete this job, with its model, checkpoints and log?";
  const remove = deleteButton("Delete job", question, path`jobs/${id}`, "/jobs");
  const model = h("span");
  const update = (job) => {
    cancel.hidden = !isActive(job) || job.cancel_requested;
    retry.hidden = !canRetry(job);
    checkpoint.hidden = job.checkpoint_step === null;
    logs.hidden = !job.has_log_dir;
    remove.hidden = isActive(job);
    if (job.model_file && !model.firstChild)
      fill(model, downloadButton("Download model", path`jobs/${id}/model`, job.model_file));
  };
  return { buttons: [cancel, retry, checkpoint, logs, model, remove], update };
}

function summaryOf(job) {
  const { predicted_step_time_s: predicted, measured_step_time_s: measured, plan } = job;
  const both = predicted && measured;
  const link = plan && h("a", { href: address(`/plans/${job.plan_id}`) }, strategy(plan.strategy));
  const rate = (time) => (plan && time ? `${figure(plan.batch_size / time)} samples a second` : "");
  return [
    job.error && notice(job.status === "failed" ? "bad" : "warn", job.error),
    canRetry(job) &&
      job.checkpoint_step > 0 &&
      h("p.muted", `A retry goes on from step ${count(job.checkpoint_step)}.`),
    h(
      "dl.stats",
      stat("Steps", stepsOf(job), job.steps_total > 0 && meter(job.steps_done / job.steps_total)),
      stat("Loss", lossOf(job), "Of the last step"),
      stat("Predicted step time", stepTimeOf(predicted), link),
      stat("Measured step time", stepTimeOf(measured), rate(measured)),
      stat("Against predicted", both ? change(measured, predicted) : "–", "The median after warm-up"),
      stat("Run time", runTimeOf(job), dotted(attemptsOf(job), isActive(job) && job.progress)),
    ),
  ];
}

function attemptsCard({ attempts }) {
  const steps = ({ from_step: from, to_step: to }) => {
    if (to === null) return `From ${count(from + 1)}`;
    return to > from ? `${count(from + 1)} to ${count(to)}` : "None";
  };
  const columns = [
    ["Attempt", (attempt) => count(attempt.number)],
    ["Outcome", statusBadge],
    ["Cause", (attempt) => h("span.cause", attempt.cause ?? "")],
    ["Steps>", steps],
    ["Run time>", runTimeOf],
    ["Started>", (attempt) => when(attempt.started_at)],
  ];
  return card("Attempts", "Each goes on from the last checkpoint", table("Attempts", columns, attempts));
}

function devicesOf(job) {
  const predicted = (key) => (device) => (job.plan ? size(job.plan.stages[device.stage].estimate.memory[key]) : "–");
  const columns = [
    ["Device", (device) => device.name],
    ["Stage>", (device) => count(device.stage)],
    ["Predicted weights>", predicted("weight_bytes")],
    ["Held weights>", (device) => size(device.weight_bytes)],
    ["Predicted optimizer state>", predicted("optimizer_bytes")],
    ["Held optimizer state>", (device) => size(device.optimizer_bytes)],
  ];
  return card(
    "Held by each device",
    "Predictions are for the stage's fullest device",
    table("Devices", columns, job.devices),
  );
}
