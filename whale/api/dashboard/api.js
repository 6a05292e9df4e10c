// The REST API, and the token that goes with it.

import { pause, saveFile } from "./dom.js";

// Local storage lets a shared address open in a new tab without signing in again.
const TOKEN = "whale.token";

export const hasToken = () => localStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => localStorage.setItem(TOKEN, token.trim());
export const forgetToken = () => localStorage.removeItem(TOKEN);

export class ApiError extends Error {
  /** The status is 0 where no answer came. */
  constructor(status, { message, form_message: ours, field = null }) {
    super(ours ?? message);
    this.status = status;
    this.field = field;
  }
}

/** A tag that escapes its values, since ids come from the address: path`plans/${id}`. */
export const path = (strings, ...values) => String.raw(strings, ...values.map(encodeURIComponent));

const send = (route, options) => request(`v1/${route}`, options);

async function request(address, { body, ...options }) {
  const token = localStorage.getItem(TOKEN) ?? "";
  // fetch would throw on a character that a header cannot hold, which would read as a network failure.
  const headers = { Authorization: `Bearer ${token.replace(/[^\x20-\x7e]/g, "?")}` };
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(address, { ...options, headers, body: body && JSON.stringify(body) }).catch(() => {
    options.signal?.throwIfAborted();
    throw new ApiError(0, { message: "The service does not answer. Check that it is running, then try again." });
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("refused"));
  // A proxy's error page is not in the service's shape.
  const problem = (await response.json().catch(() => null))?.error;
  throw new ApiError(response.status, problem?.message ? problem : { message: `The answer was ${response.status}.` });
}

export const get = async (route, signal) => (await send(route, { signal })).json();

/** The fields, runtimes and strategy keys that the service takes. */
export const getForm = async (signal) => (await request("form.json", { signal })).json();

export const post = async (route, signal, body) => (await send(route, { method: "POST", body, signal })).json();

export const patch = async (route, body) => (await send(route, { method: "PATCH", body })).json();

export const remove = (route) => send(route, { method: "DELETE" });

export async function download(route, name) {
  saveFile(await (await send(route, {})).blob(), name);
}

/** Ask one of the planning routes, and report its progress until the result comes. */
export async function compute(route, body, onProgress, signal) {
  let response = await send(`${route}?wait=0`, { method: "POST", body, signal });
  while (response.status === 202) {
    const pending = await response.json();
    onProgress(pending.progress || (pending.status === "queued" ? "Waiting for a free worker" : "Starting"));
    await pause(400, signal);
    response = await send(path`requests/${pending.id}`, { signal });
  }
  return response.json();
}

/**
 * Call `refresh` until it returns true or the page is left. A service that restarts is waited for, and
 * `onTrouble` gets each failure, then null once it answers again.
 */
export async function poll(refresh, milliseconds, onTrouble, signal) {
  while (!signal.aborted) {
    try {
      const done = !document.hidden && (await refresh());
      onTrouble(null);
      if (done) return;
    } catch (error) {
      if (signal.aborted) return;
      onTrouble(error);
      if (error.status >= 400 && error.status < 500) return;
    }
    await pause(milliseconds);
  }
}
