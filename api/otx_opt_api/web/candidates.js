// A job's candidates, on a plot and in a table. Once it has ended, another of them can be taken.

import { start } from "./api.js";
import { action, el, errorLine, figures, fill, fixed, megabytes, section, whenChanged } from "./dom.js";
import { plot, worstDrop } from "./plot.js";

const LEGEND =
  "A drop here is the worse of the precisions that the model may run at. Each point is at the larger of that and the drop " +
  "expected on unseen images. Filled points keep the budget.";

export function candidatesBox(signal, path) {
  const [chart, table, errors] = [el("div"), el("div", { class: "candidates" }), errorLine()];
  const selected = el("p", { class: "row selected", "aria-live": "polite" });
  const box = section("Candidates", chart, el("small", {}, LEGEND), selected, errors, table);
  let drawPlot = () => {};
  addEventListener("resize", () => drawPlot(), { signal });
  box.hidden = true;

  const show = whenChanged(({ figures: report, choices = [] }) => {
    box.hidden = !report || (Boolean(report.candidate) && report.speedup === null);
    if (box.hidden) return;
    // A borrowed backbone is only ever a part of a cascade.
    const candidates = report.candidates.filter((each) => !each.details.borrowed).toSorted((a, b) => b.speedup - a.speedup);

    function offer({ name }) {
      if (report.verdict === "accepted" && name === report.candidate) return el("b", { class: "good" }, "Chosen");
      const choice = choices.find((each) => each.candidate === name);
      const ending = choice?.max_drop == null ? "" : ` with a budget of ${choice.max_drop}`;
      return choice && action(`Take${ending}`, errors, () => start(`${path}/pick`, choice), { "aria-label": `Take ${name}${ending}` });
    }

    function select(name) {
      const each = candidates.find((candidate) => candidate.name === name);
      for (const marked of box.querySelectorAll("[data-name]")) marked.classList.toggle("marked", marked.dataset.name === name);
      const about = `: ${each.technique}. ${fixed(each.speedup)}x, with a drop of ${fixed(worstDrop(each))} measured and ${fixed(each.expected_drop)} expected.`;
      fill(selected, el("span", {}, el("b", {}, name), about), offer(each));
    }

    const drop = (value) => el("span", { class: value > report.budget && "bad" }, fixed(value));
    const rows = candidates.map((each) => [
      el("div", { class: "row" }, el("span", { title: each.technique }, each.name), offer(each)),
      `${fixed(each.speedup)}x`,
      drop(worstDrop(each)),
      drop(each.expected_drop),
      megabytes(each.size_bytes),
    ]);
    fill(table, rows.length > 0 && figures("Candidates", ["Candidate", "Speed", "Drop", "Expected", "Size"], rows));
    table.querySelectorAll("tr:has(td)").forEach((row, place) => (row.dataset.name = candidates[place].name));
    fill(selected);
    drawPlot = () => fill(chart, plot(report, candidates, select));
    drawPlot();
  });
  return [box, show];
}
