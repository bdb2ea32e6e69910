// The list of jobs.

import { get } from "./api.js";
import { action, badge, el, errorLine, fill, keepFresh, modelOf, when } from "./dom.js";

export async function jobsView(signal) {
  const [list, errors, rows] = [el("ul", { class: "jobs" }), errorLine(), new Map()];
  const ticked = () => [...list.querySelectorAll("input:checked")].map((box) => box.value);
  const compare = el("button", { disabled: true, onclick: () => (location.hash = `#/compare/${ticked().join("/")}`) }, "Compare");
  const empty = el("p", {}, "There are no jobs yet. ", el("a", { href: "#/new" }, "Start one."));
  let cursor;

  // Rows stay in place, so that ticks and the keyboard's focus outlast a refresh.
  function rowFor(job) {
    const onchange = () => (compare.disabled = ticked().length !== 2);
    const box = el("input", { type: "checkbox", value: job.id, onchange, "aria-label": `Compare ${modelOf(job)} of ${when(job.created_at)}` });
    const [state, detail, bar] = [el("span"), el("small"), el("progress", { max: 100, "aria-label": "Progress" })];
    const row = el("li", {}, box, el("a", { href: `#/jobs/${job.id}` }, modelOf(job)), state, detail, bar);
    function update(latest) {
      box.disabled = !["succeeded", "not_met"].includes(latest.state);
      Object.assign(bar, { value: latest.progress, hidden: latest.state !== "running" });
      fill(state, badge(latest.state));
      fill(detail, [when(latest.created_at), latest.task, latest.step].filter(Boolean).join(" · "));
    }
    return { row, update };
  }

  function merge(jobs, add) {
    for (const job of jobs) {
      if (!rows.has(job.id)) add(rows.set(job.id, rowFor(job)).get(job.id).row);
      rows.get(job.id).update(job);
    }
    empty.hidden = rows.size > 0;
    older.hidden = cursor === null;
  }

  const older = action("Older jobs", errors, async () => {
    const page = await get(`/jobs?cursor=${cursor}`);
    cursor = page.next_cursor;
    merge(page.items, (row) => list.append(row));
  });
  await keepFresh(signal, errors, async () => {
    const page = await get("/jobs");
    if (cursor === undefined) cursor = page.next_cursor;
    merge(page.items.toReversed(), (row) => list.prepend(row));
  });
  const toolbar = el("p", { class: "row" }, compare, el("small", {}, "Tick two finished jobs."));
  return [el("h1", {}, "Jobs"), errors, el("section", {}, toolbar, list, empty, older)];
}
