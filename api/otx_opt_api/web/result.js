// A finished job's result.

import { download, upload } from "./api.js";
import { action, el, errorLine, figures, fill, megabytes, section } from "./dom.js";

const snippet = (isPinned) => `# With the downloaded zip unpacked into the folder model/:
import otx_opt

for prediction in otx_opt.predict("model", ["image.jpg"]):
    print(prediction)

# Or with OpenVINO alone, on a preprocessed float32 batch:
import openvino

as_measured = ${isPinned ? '{"INFERENCE_PRECISION_HINT": "f32"}' : "{}"}
outputs = openvino.compile_model("model/openvino.xml", "CPU", as_measured)(batch)`;

export const fixed = (value) => value.toFixed(2);

/** The steps from the original to the reported candidate. */
export function lineage(report) {
  const steps = [];
  const named = (name) => report.candidates.find((each) => each.name === name);
  for (let step = named(report.candidate); step; step = named(step.parent)) steps.unshift(step);
  return steps;
}

/** What goes above the plot, and what goes below it. */
export function resultParts(job) {
  const { report } = job;
  const accepted = report.verdict === "accepted";
  const [sentence, ...caveats] = report.reason.split(/(?<=\.) (?=[A-Z])/);
  const keyNotes = report.key_notes ?? [];
  const top = el(
    "section",
    {},
    el("p", { class: "verdict" }, el("b", { class: accepted ? "good" : "bad" }, accepted ? "Accepted. " : "Budget not met. "), sentence),
    el("p", { class: "muted" }, caveats.join(" ")),
    keyNotes.map((note) => el("p", {}, el("b", {}, "Note. "), note)),
    report.optimized && cards(report),
  );
  const others = report.notes.filter((note) => !keyNotes.includes(note));
  const notes = others.length > 0 && section("Notes", el("ul", {}, others.map((note) => el("li", {}, note))));
  const contributes = report.optimized && report.speedup !== null && !report.budget_only;
  return [top, [report.paths?.length > 0 && cascade(report), contributes && contributions(report), downloads(job, accepted), accepted && trial(job), notes]];
}

function cards(report) {
  const { baseline, optimized, speedup, metric, drop, drop_interval: [low, high], test } = report;
  const overFp32 = ["BF16", "FP16"].includes(report.baseline_precision) && speedup !== null;
  const card = (name, value, detail) => el("div", {}, name, el("b", {}, value), el("small", {}, detail));
  const timed = speedup !== null;
  return el(
    "div",
    { class: "cards" },
    timed && card("Speed", `${fixed(speedup)}x`, `${fixed(baseline.latency_ms)} → ${fixed(optimized.latency_ms)} ms per image`),
    overFp32 && card("Over FP32", `${fixed(report.speedup_over_fp32)}x`, `the original is faster in ${report.baseline_precision}`),
    card(`Validation ${metric}`, fixed(optimized.score), `from ${fixed(baseline.score)}: a drop of ${fixed(drop)} (${fixed(low)} to ${fixed(high)})`),
    test && card(`Test ${metric}`, fixed(test.optimized), `from ${fixed(test.baseline)}${test.repeat ? ", a repeat" : ""}`),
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

function downloads(job, accepted) {
  const [errors, path] = [errorLine(), `/jobs/${job.id}`];
  const file = (name) => action(name, errors, () => download(`${path}/artifacts/${name}`, name));
  const everything = () => download(`${path}/bundle`, `model-${job.id.slice(0, 8)}.zip`);
  return section(
    "Downloads",
    el(
      "div",
      { class: "row" },
      action(accepted ? "The model, as a zip" : "The nearest candidates, as a zip", errors, everything, { class: "primary" }),
      [...(accepted ? ["openvino.xml", "openvino.bin"] : []), "report.html", "report.json"].map(file),
    ),
    errors,
    accepted && el("pre", { tabindex: 0, "aria-label": "Python that runs the model" }, snippet(lineage(job.report).at(-1).inference_precision !== "default")),
  );
}

function trial(job) {
  const [errors, answers] = [errorLine(), el("div", { class: "grid", "aria-live": "polite" })];
  async function onchange() {
    if (!input.files.length) return;
    errors.textContent = "";
    fill(answers, "Running both models…");
    try {
      const { original, optimized } = await upload(`/jobs/${job.id}/predictions`, { file: input.files[0] });
      const side = (name, { caption, picture }) =>
        el("figure", {}, el("img", { src: picture ?? original.picture, alt: "" }), el("figcaption", {}, el("b", {}, `${name}: `), caption));
      fill(answers, side("Original", original), side("Optimized", optimized));
    } catch (error) {
      fill(answers);
      errors.textContent = error.message;
    }
  }
  const input = el("input", { type: "file", accept: "image/*", onchange, "aria-label": "An image of your own" });
  return section("Try an image", el("p", {}, input), errors, answers);
}
