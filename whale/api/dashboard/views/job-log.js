// A job's log. The service has already done what a terminal would, so its text is plain.

import { get, path } from "../api.js";
import { fill, h, saveFile } from "../dom.js";
import { actionButton, card, cardActions } from "../widgets.js";

// A browser lays out the whole log on each addition, so a long one keeps only its end.
const MOST_CHARACTERS = 200_000;

/** `add` takes each part that the service sends. */
export function jobLog(id, signal) {
  const [lines, openLine] = [h("span"), h("span")];
  const log = h("pre.log", { tabindex: 0, role: "region", "aria-label": "Log text" }, lines, openLine);
  const add = ({ text, open_line: open }) => {
    if (!text && open === openLine.textContent) return;
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    if (text) lines.append(text);
    openLine.textContent = open;
    if (lines.textContent.length > 2 * MOST_CHARACTERS) {
      fill(
        lines,
        "[Earlier lines are left out. “Download log” has them.]\n",
        lines.textContent.slice(-MOST_CHARACTERS),
      );
    }
    if (following) log.scrollTop = log.scrollHeight;
  };
  const download = actionButton("button", "Download log", async () => saveFile(await whole(id, signal), `${id}.log`));
  return { element: card("Log", "", cardActions(download), log), add };
}

async function whole(id, signal) {
  const parts = [];
  for (let after = 0; ;) {
    const { text, next } = await get(path`jobs/${id}/logs?after=${after}`, signal);
    if (next === after) return new Blob(parts, { type: "text/plain" });
    parts.push(text);
    after = next;
  }
}
