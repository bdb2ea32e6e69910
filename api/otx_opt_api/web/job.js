// One job: how far it has come and, once it has ended, its result.

import { call, get } from "./api.js";
import { action, badge, el, errorLine, fill, keepFresh, modelOf, section, when } from "./dom.js";
import { plot } from "./plot.js";
import { resultParts } from "./result.js";

const isOpen = (job) => ["queued", "running"].includes(job.state);

export async function jobView(signal, id) {
  const path = `/jobs/${id}`;
  const [title, about, errors, trouble] = [el("h1"), el("p", { class: "muted" }), errorLine(), errorLine()];
  const [step, bar, buttons] = [el("p", { role: "status" }), el("progress", { max: 100, "aria-label": "Progress" }), el("p", { class: "row" })];
  const [status, verdict, details, chart, footer] = [el("section", {}, step, bar), el("div"), el("div"), el("div"), el("div")];
  const legend = el("small", {}, "Filled points keep the budget, as measured and as expected on unseen images.");
  const [log, chartBox] = [el("pre", { tabindex: 0, role: "log", "aria-label": "Log", "aria-live": "off" }), section("Candidates", chart, legend)];
  const logBox = el("details", { class: "panel" }, el("summary", {}, "Log"), log);
  let shownState;
  let draw = () => {};
  addEventListener("resize", () => draw(), { signal });

  const post = (ending) => call(`${path}/${ending}`, { method: "POST" });
  const cancel = action("Cancel", errors, () => post("cancel").then(refresh));
  const resume = action("Resume", errors, () => post("resume").then(() => keepFresh(signal, trouble, refresh)));
  const remove = action("Delete", errors, async () => {
    if (!confirm("Delete this job and its files?")) return;
    await call(path, { method: "DELETE" });
    location.hash = "#/jobs";
  });

  function showState(job) {
    fill(title, modelOf(job), " ", badge(job.state));
    fill(about, [when(job.created_at), job.task, job.report?.preset ?? job.request.preset].filter(Boolean).join(" · "));
    fill(buttons, isOpen(job) ? cancel : [["cancelled", "failed"].includes(job.state) && resume, remove]);
    (job.report ? footer : status).append(buttons, errors);
    // The button that had the keyboard's focus may just have gone.
    if (document.activeElement === document.body) title.parentElement?.focus({ preventScroll: true });
    const [top, rest] = job.report ? resultParts(job) : [];
    fill(verdict, top);
    fill(details, rest);
    status.hidden = Boolean(job.report);
    bar.hidden = !isOpen(job);
    logBox.open = !job.report;
    step.className = job.error ? "bad" : "";
  }

  async function refresh() {
    const job = await get(path);
    const [figures, text] = await Promise.all([job.report ?? get(`${path}/standings`), call(`${path}/logs`).then((each) => each.text())]);
    if (job.state !== shownState) showState(job);
    shownState = job.state;
    bar.value = job.progress;
    const words = job.error ?? job.step ?? { queued: "Waiting for a worker", running: "Starting" }[job.state] ?? "Its work so far is kept.";
    if (step.textContent !== words) step.textContent = words;
    chartBox.hidden = !figures || (job.report?.candidate && job.report.speedup === null);
    draw = () => figures && fill(chart, plot(figures, job.state === "succeeded" && job.report.candidate));
    draw();
    if (log.textContent !== text) {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
      log.textContent = text;
      if (atEnd) log.scrollTop = log.scrollHeight;
    }
    return isOpen(job);
  }

  await keepFresh(signal, trouble, refresh);
  return [title, about, trouble, status, verdict, chartBox, details, logBox, footer];
}
