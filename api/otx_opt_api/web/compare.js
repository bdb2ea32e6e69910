// Two finished jobs side by side.

import { get } from "./api.js";
import { badge, el, figures, fixed, megabytes, titleOf, when } from "./dom.js";
import { lineage } from "./result.js";

const ROWS = {
  State: (job) => badge(job.state),
  Started: (job) => when(job.created_at),
  Dataset: (job) => job.dataset_name,
  Preset: ({ report }) => report.preset,
  Budget: ({ report }) => report.budget,
  Original: ({ report }) => `${report.metric} ${fixed(report.baseline.score)}`,
  Optimized: ({ report }) => report.optimized && `${report.metric} ${fixed(report.optimized.score)}`,
  Drop: ({ report }) => report.optimized && `${fixed(report.drop)} (${report.drop_interval.map(fixed).join(" to ")})`,
  Speed: ({ report }) => report.speedup && `${fixed(report.speedup)}x, ${fixed(report.optimized.latency_ms)} ms`,
  Size: ({ report }) => report.optimized && megabytes(report.optimized.size_bytes),
  Techniques: ({ report }) => lineage(report).map((step) => step.technique).join("; "),
  "Job time": ({ report }) => `${Math.round(report.seconds)} s`,
};

export async function compareView(_signal, ...ids) {
  const jobs = await Promise.all(ids.map((id) => get(`/jobs/${id}`)));
  if (jobs.some((job) => !job.report)) throw new Error("Both jobs need a report.");
  const differ = (read) => read(jobs[0]) !== read(jobs[1]);
  const header = ["", ...jobs.map((job) => el("a", { href: `#/jobs/${job.id}` }, titleOf(job)))];
  const rows = Object.entries(ROWS).map(([name, read]) => [name, ...jobs.map((job) => read(job) ?? "none")]);
  return [
    el("h1", {}, "Two jobs compared"),
    differ((job) => job.request.dataset) && el("p", { class: "muted" }, "They name different datasets, so their scores may not compare."),
    differ((job) => job.report.environment.cpu) && el("p", { class: "muted" }, "They ran on different CPUs, so their times do not compare."),
    el("section", { class: "comparison" }, figures("Comparison", header, rows)),
  ];
}
