// One job: how far it has come and, once it has ended, its result.

import { call, get, post } from "./api.js";
import { candidatesBox } from "./candidates.js";
import { action, badge, clock, el, errorLine, fill, keepFresh, titleOf, whenChanged } from "./dom.js";
import { downloadsBox } from "./downloads.js";
import { draftOf, openDraft } from "./draft.js";
import { inPageWords } from "./fields.js";
import { describeJob } from "./jobs.js";
import { resultDetails, verdictBox } from "./result.js";

const isOpen = (job) => ["queued", "running"].includes(job.state);
const WAITING = { queued: "Waiting for a worker", running: "Starting", cancelled: "Its work so far is kept.", succeeded: "The export is ready." };

function logBox() {
  const log = el("pre", { tabindex: 0, role: "log", "aria-label": "Log", "aria-live": "off" });
  let followsEnd = true;
  const toEnd = () => followsEnd && (log.scrollTop = log.scrollHeight);
  log.addEventListener("scroll", () => (followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30));
  new ResizeObserver(toEnd).observe(log); // it has no height until it is shown
  const show = whenChanged((text) => {
    log.textContent = text;
    toEnd();
  });
  return [el("details", { class: "panel" }, el("summary", {}, "Log"), log), show];
}

function timeOf({ seconds, time_limit }) {
  return `${clock(seconds)} used${time_limit ? `, at most ${clock(Math.max(time_limit - seconds, 0))} left` : ""}`;
}

export async function jobView(signal, id) {
  const path = `/jobs/${id}`;
  const [title, about, errors, trouble] = [el("h1"), el("p", { class: "muted" }), errorLine(), errorLine()];
  const [step, time, buttons] = [el("p", { role: "status" }), el("p", { class: "muted time" }), el("p", { class: "row" })];
  const bar = el("progress", { max: 100, "aria-label": "Progress" });
  const [status, verdict, files, details] = [el("section", {}, step, bar, time), el("div"), el("div"), el("div")];
  const [candidates, showCandidates] = candidatesBox(signal, path);
  const [log, showLog] = logBox();
  const content = el("div", {}, buttons, errors, status, verdict, files, candidates, details, log);
  let [job, downloads] = [];

  const cancel = action("Cancel", errors, () => post(`${path}/cancel`).then(refresh));
  const resume = action("Resume", errors, () => post(`${path}/resume`).then(refresh));
  const edit = action("Edit and run again", errors, () => openDraft(draftOf(job)));
  const remove = action("Delete", errors, async () => {
    if (!confirm("Delete this job and its files?")) return;
    await call(path, { method: "DELETE" });
    location.hash = "#/jobs";
  });

  const showState = whenChanged(() => {
    fill(title, titleOf(job), " ", badge(job.state));
    fill(about, `${job.task} · ${describeJob(job)}`, job.parent && [" · ", el("a", { href: `#/jobs/${job.parent}` }, "the job that it comes from")]);
    fill(buttons, isOpen(job) && cancel, ["cancelled", "failed"].includes(job.state) && resume, edit, !isOpen(job) && remove);
    // The button that had the keyboard's focus may just have gone.
    if (document.activeElement === document.body) title.parentElement?.focus({ preventScroll: true });
    downloads = (job.report || job.state === "succeeded") && downloadsBox(job);
    fill(verdict, job.outcome && verdictBox(job));
    fill(files, downloads?.box);
    fill(details, job.report && resultDetails(job));
    status.hidden = Boolean(job.outcome);
    bar.hidden = time.hidden = !isOpen(job);
    log.open = !job.report;
    step.className = job.error ? "bad" : "";
  });

  async function refresh() {
    try {
      job = await get(path);
    } catch (error) {
      if (error.status !== 404 || !job) throw error;
      fill(content, el("p", {}, "This job has been deleted. ", el("a", { href: "#/jobs" }, "See the others.")));
      return 3600;
    }
    showState(job.state);
    bar.value = job.progress;
    time.textContent = timeOf(job);
    const words = job.error ? inPageWords(job.error) : (job.step ?? WAITING[job.state]);
    if (step.textContent !== words) step.textContent = words;
    const [figures, text] = await Promise.all([job.report ?? get(`${path}/standings`), call(`${path}/logs`).then((each) => each.text()), downloads?.refresh?.()]);
    showCandidates({ figures, choices: job.outcome?.choices });
    showLog(text);
    return isOpen(job) ? 1 : 2;
  }

  await keepFresh(signal, trouble, refresh);
  return [title, about, trouble, content];
}
