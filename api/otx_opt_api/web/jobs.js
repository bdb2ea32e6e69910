// The list of jobs.

import { newest } from "./api.js";
import { action, badge, dotted, el, errorLine, fill, fixed, keepFresh, liveRows, titleOf, when } from "./dom.js";

const PAGE = 50;

export const describeJob = (job) =>
  dotted(job.name && job.model_name, `on ${job.dataset_name}`, job.preset, job.budget !== null && `budget ${job.budget}`, job.kind === "pick" && "picked", job.owner, when(job.created_at));

export async function jobsView(signal) {
  const [list, errors] = [el("ul", { class: "rows jobs" }), errorLine()];
  const ticked = () => [...list.querySelectorAll("input:checked")].map((box) => box.value);
  const compare = el("button", { disabled: true, onclick: () => (location.hash = `#/compare/${ticked().join("/")}`) }, "Compare");
  const empty = el("p", {}, "There are no jobs yet. ", el("a", { href: "#/new" }, "Start one."));
  const offerToCompare = () => (compare.disabled = ticked().length !== 2);
  let count = PAGE;

  const show = liveRows(list, (job) => {
    const box = el("input", { type: "checkbox", value: job.id, onchange: offerToCompare, "aria-label": `Compare ${titleOf(job)} of ${when(job.created_at)}` });
    const [state, result, bar] = [el("span"), el("span"), el("progress", { max: 100, "aria-label": "Progress" })];
    const row = el("li", {}, box, el("a", { href: `#/jobs/${job.id}` }, titleOf(job)), state, result, el("small", {}, describeJob(job)), bar);
    function update(latest) {
      box.disabled = latest.drop === null || latest.kind === "export";
      Object.assign(bar, { value: latest.progress, hidden: latest.state !== "running" });
      fill(state, badge(latest.state));
      fill(result, dotted(latest.speedup && `${fixed(latest.speedup)}x`, latest.drop !== null && `drop ${fixed(latest.drop)}`, latest.step));
    }
    return { row, update };
  });

  async function refresh() {
    const { items, hasMore } = await newest("/jobs", count);
    show(items);
    [empty.hidden, older.hidden] = [items.length > 0, !hasMore];
    offerToCompare();
  }

  const older = action("Older jobs", errors, () => (count += PAGE) && refresh());
  await keepFresh(signal, errors, refresh);
  const toolbar = el("p", { class: "row" }, compare, el("small", {}, "Tick two finished jobs."));
  return [el("h1", {}, "Jobs"), errors, el("section", {}, toolbar, list, empty, older)];
}
