// A finished job's result.

import { start, upload } from "./api.js";
import { action, el, errorLine, figures, fill, fixed, megabytes, section } from "./dom.js";
import { inPageWords } from "./fields.js";

/** The steps from the original to the reported candidate. */
export function lineage(report) {
  const steps = [];
  const named = (name) => report.candidates.find((each) => each.name === name);
  for (let step = named(report.candidate); step; step = named(step.parent)) steps.unshift(step);
  return steps;
}

/** The job's own request, with other hyperparameters. Its shortcuts would outrank them. */
function changed(request, changes) {
  const { time_limit, preset, ...rest } = request;
  const kept = { ...(!changes["job.time_limit"] && { time_limit }), ...(!changes["job.preset"] && { preset }) };
  return { ...rest, ...kept, hyperparameters: { ...request.hyperparameters, ...changes } };
}

export function verdictBox({ id, request, report, state, outcome: { heading, sentence, statistics, next_steps } }) {
  const errors = errorLine();
  const take = ({ pick, changes }) => (pick ? start(`/jobs/${id}/pick`, pick) : start("/jobs", changed(request, changes)));
  return el(
    "section",
    {},
    el("h2", { class: state === "succeeded" ? "good" : "bad" }, heading),
    el("p", { class: "verdict" }, sentence),
    el("p", { class: "row" }, next_steps.map((step, place) => action(step.text, errors, () => take(step), { class: !place && "primary" }))),
    errors,
    report?.optimized && cards(report),
    statistics && el("p", { class: "muted" }, statistics),
    report?.key_notes.map((note) => el("p", {}, el("b", {}, "Note. "), inPageWords(note))),
  );
}

export function resultDetails(job) {
  const { report } = job;
  const others = report.notes.filter((note) => !report.key_notes.includes(note));
  const contributes = report.optimized && report.speedup !== null && !report.budget_only;
  return [
    report.paths.length > 0 && cascade(report),
    contributes && contributions(report),
    job.state === "succeeded" && trial(job),
    others.length > 0 && section("Notes", el("ul", {}, others.map((note) => el("li", {}, inPageWords(note))))),
  ];
}

function cards(report) {
  const { baseline, optimized, speedup, metric, drop, drop_interval: [low, high], test } = report;
  const overFp32 = ["BF16", "FP16"].includes(report.baseline_precision) && speedup !== null;
  const card = (name, value, detail) => el("div", {}, name, el("b", {}, value), el("small", {}, detail));
  const [timed, title] = [speedup !== null, metric.replaceAll("_", " ")];
  return el(
    "div",
    { class: "cards" },
    timed && card("Speed", `${fixed(speedup)}x`, `${fixed(baseline.latency_ms)} → ${fixed(optimized.latency_ms)} ms per image`),
    overFp32 && card("Over FP32", `${fixed(report.speedup_over_fp32)}x`, `the original is faster in ${report.baseline_precision}`),
    card(`Validation ${title}`, fixed(optimized.score), `from ${fixed(baseline.score)}: a drop of ${fixed(drop)} (${fixed(low)} to ${fixed(high)})`),
    test && card(`Test ${title}`, fixed(test.optimized), `from ${fixed(test.baseline)}${test.repeat ? ", a repeat" : ""}`),
    timed && card("Size", megabytes(optimized.size_bytes), `from ${megabytes(baseline.size_bytes)}`),
  );
}

function cascade({ paths, baseline }) {
  const rows = paths.map(({ stage, share, latency_ms }) => [stage, `${(100 * share).toFixed(1)}%`, `${fixed(latency_ms)} ms`, `${fixed(baseline.latency_ms / latency_ms)}x`]);
  const title = "The cascade";
  return section(title, figures(title, ["Answered by", "Images", "Time", "Speed"], rows));
}

function contributions(report) {
  const rows = lineage(report).map((step, place, steps) => {
    const { speedup, expected_drop } = steps[place - 1] ?? { speedup: 1, expected_drop: 0 };
    return [step.technique, `${fixed(step.speedup / speedup)}x`, fixed(step.expected_drop - expected_drop)];
  });
  const title = "What each technique contributed";
  return section(title, figures(title, ["Technique", "Speed", "Expected drop"], rows));
}

function trial(job) {
  const [errors, answers] = [errorLine(), el("div", { class: "grid", "aria-live": "polite" })];
  let latest = new AbortController();
  async function onchange() {
    if (!input.files.length) return;
    latest.abort(); // so that a slow answer for an earlier image never replaces this one's
    const { signal } = (latest = new AbortController());
    errors.textContent = "";
    fill(answers, "Running both models…");
    try {
      const { original, optimized } = await upload(`/jobs/${job.id}/predictions`, { file: input.files[0] }, signal);
      const side = (name, { caption, picture }) =>
        el("figure", {}, el("img", { src: picture ?? original.picture, alt: "" }), el("figcaption", {}, el("b", {}, `${name}: `), caption));
      fill(answers, side("Original", original), side("Optimized", optimized));
    } catch (error) {
      if (signal.aborted) return;
      fill(answers);
      errors.textContent = error.message;
    }
  }
  const input = el("input", { type: "file", accept: "image/*", onchange, "aria-label": "An image of your own" });
  return section("Try an image", el("p", {}, input), errors, answers);
}
