// Signs in, and shows the view that the address names.

import { session } from "./api.js";
import { compareView } from "./compare.js";
import { el, fill } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { newJobView } from "./new_job.js";
import { uploadsView } from "./uploads.js";

const ROUTES = [
  [/^#\/jobs\/(\w+)$/, jobView],
  [/^#\/jobs$/, jobsView],
  [/^#\/uploads$/, uploadsView],
  [/^#\/compare\/(\w+)\/(\w+)$/, compareView],
  [/^/, newJobView],
];
const main = document.querySelector("main");
let current = new AbortController();

function leave() {
  current.abort();
  current = new AbortController();
  return current.signal;
}

function put(...view) {
  fill(main, view).focus({ preventScroll: true });
  document.title = `${main.querySelector("h1").firstChild.textContent} · otx-opt`;
  scrollTo(0, 0);
}

async function show() {
  if (location.hash.startsWith("#key=")) {
    session.key = location.hash.slice(5);
    history.replaceState(null, "", "#/new"); // so that the key is neither shown nor bookmarked
  }
  if (!session.key) return signIn();
  const [pattern, view] = ROUTES.find(([each]) => each.test(location.hash));
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash && link.hash === location.hash ? "page" : null;
  const signal = leave();
  const content = await view(signal, ...location.hash.match(pattern).slice(1)).catch((error) => [
    el("h1", {}, "This cannot be shown"),
    el("p", { class: "error" }, error.message),
    el("p", {}, el("a", { href: "#/jobs" }, "See all jobs.")),
  ]);
  if (!signal.aborted) put(content);
}

function signIn(message) {
  leave();
  const input = el("input", { id: "token", type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    session.key = input.value.trim();
    show();
  }
  put(
    el("h1", {}, "Sign in"),
    el(
      "form",
      { class: "panel field", onsubmit },
      el("p", {}, "Open the link that otx-opt serve printed, or enter your token."),
      el("label", { for: "token" }, "Token"),
      input,
      el("p", { class: "error", role: "alert" }, message),
      el("p", {}, el("button", { class: "primary" }, "Sign in")),
    ),
  );
}

addEventListener("hashchange", show);
addEventListener("signedout", () => signIn("That token is wrong or revoked, or the service has restarted since it printed the link."));
// A file that misses its target would replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
show();
