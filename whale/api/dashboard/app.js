// Turn the address into a page. A view takes {id, query, signal} and returns its nodes; `signal` ends with the page.

import { address, currentAddress, remember } from "./address.js";
import { ApiError, forgetToken, hasToken, keepToken } from "./api.js";
import { fill, h } from "./dom.js";
import { startTheme } from "./theme.js";
import { compareView } from "./views/compare.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { modelsView, modelView } from "./views/models.js";
import { planView } from "./views/plan.js";
import { plansView } from "./views/plans.js";
import { requestView } from "./views/request.js";
import { signInView } from "./views/sign-in.js";
import { busy, emptyPage } from "./widgets.js";

const ROUTES = [
  [/^\/(?:plans)?$/, "plans", plansView],
  [/^\/new$/, "plans", requestView],
  [/^\/compare$/, "plans", compareView],
  [/^\/plans\/([\w-]+)$/, "plans", planView],
  [/^\/models$/, "models", modelsView],
  [/^\/models\/([\w-]+)$/, "models", modelView],
  [/^\/jobs$/, "jobs", jobsView],
  [/^\/jobs\/([\w-]+)$/, "jobs", jobView],
];

const main = document.querySelector("main");
const signOut = document.getElementById("sign-out");
let leaving = new AbortController();

async function show({ refused = false } = {}) {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const { path, query } = currentAddress();
  if (query.has("token")) {
    keepToken(query.get("token"));
    remember({ token: null });
  }
  const [pattern, section, view] = ROUTES.find(([candidate]) => candidate.test(path)) ?? [];
  signOut.hidden = !hasToken();
  for (const link of document.querySelectorAll("[data-section]")) {
    link.ariaCurrent = link.dataset.section === section ? "page" : null;
  }
  if (!hasToken()) return present(signInView(refused, show));
  if (!view) return present(failure({ status: 404, message: "The dashboard has no page at this address." }));
  fill(main, busy("Loading"));
  try {
    const nodes = await view({ id: path.match(pattern)[1], query, signal });
    if (!signal.aborted) present(nodes);
  } catch (error) {
    if (signal.aborted) return;
    present(failure(error));
    if (!(error instanceof ApiError)) throw error;
  }
}

function present(nodes) {
  fill(main, nodes);
  document.title = `${main.querySelector("h1").textContent} · Whale`;
  scrollTo(0, 0);
  // The link that had the focus is gone, so the keyboard carries on from the new page.
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

function failure({ status, message }) {
  const back = h("a.button", { href: address("/plans") }, "All plans");
  if (status === 404) return emptyPage("Not found", message, back);
  return emptyPage(
    "This page did not load",
    message,
    h("button.primary", { onclick: () => show() }, "Try again"),
    back,
  );
}

addEventListener("hashchange", () => show());
addEventListener("refused", () => {
  forgetToken();
  show({ refused: true });
});
signOut.addEventListener("click", () => {
  forgetToken();
  show();
});
document.getElementById("skip").addEventListener("click", () => main.focus());
startTheme(document.getElementById("theme"));
show();
