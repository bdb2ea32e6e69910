// Drop against speed, with the budget drawn in.

import { fixed, svg } from "./dom.js";

function axis(low, high, start, end, count) {
  const rough = (high - low) / count;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const ticks = [];
  for (let tick = Math.ceil(low / step) * step; tick < high; tick += step) ticks.push(Number(tick.toFixed(6)));
  return Object.assign((value) => start + ((value - low) / (high - low)) * (end - start), { ticks });
}

export const worstDrop = (each) => Math.max(each.drop, each.other_precision_drop ?? -Infinity);
const heldDrop = (each) => Math.max(worstDrop(each), each.expected_drop);

/** `onSelect` gets a candidate's name. Far-off candidates stand at the upper edge, to leave room for the others. */
export function plot({ metric, budget, verdict, candidate: shown }, candidates, onSelect) {
  const [width, height, left] = [Math.min(document.body.clientWidth - 66, 894), 270, 44];
  const drops = [0, ...candidates.map(heldDrop), ...(budget < 100 ? [budget] : [])];
  const needed = candidates.filter((each) => each.name === shown).map(heldDrop);
  const [lowest, highest] = [Math.min(...drops), Math.min(Math.max(...drops), Math.max(4 * budget, 1, ...needed))];
  const margin = Math.max(0.14 * (highest - lowest), 0.1);
  const x = axis(0, 1.15 * Math.max(1, ...candidates.map((each) => each.speedup)), left, width - 8, Math.max(width / 100, 4));
  const y = axis(lowest - margin, highest + margin, height - 40, 18, 5);
  const text = (content, across, down, anchor = "middle") => svg("text", { x: across, y: down, "text-anchor": anchor }, String(content));
  const rule = (drop, kind) => svg("line", { x1: left, x2: width - 8, y1: y(drop), y2: y(drop), class: kind });

  function dot(each) {
    const kind = each.name === shown && verdict === "accepted" ? "chosen" : each.within_budget ? "within" : "";
    const [place, label] = [{ cx: x(each.speedup), cy: y(Math.min(heldDrop(each), highest)) }, `${each.name}: ${fixed(each.speedup)}x, drop ${fixed(heldDrop(each))}`];
    const onclick = () => onSelect(each.name);
    function onkeydown(event) {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      onclick();
    }
    return svg(
      "g",
      { role: "button", tabindex: 0, "aria-label": label, "data-name": each.name, onclick, onkeydown },
      svg("title", {}, label),
      svg("circle", { ...place, r: 14, class: "target" }),
      svg("circle", { ...place, r: kind === "chosen" ? 7 : 5, class: kind }),
      kind === "chosen" && text("chosen", place.cx, place.cy - 12),
    );
  }

  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `Drop in ${metric} against speed` },
    y.ticks.map((tick) => [rule(tick, "rule"), text(tick, left - 8, y(tick) + 4, "end")]),
    x.ticks.map((tick) => text(`${tick}x`, x(tick), height - 22)),
    text(`points of ${metric.replaceAll("_", " ")} lost`, 0, 11, "start"),
    text("speed over the original", (width + left) / 2, height - 4),
    budget < 100 && [rule(budget, "budget"), text("budget", left + 4, y(budget) - 5, "start")],
    svg("rect", { x: x(1) - 5, y: y(0) - 5, width: 10, height: 10 }),
    text("original", x(1), y(0) + 18),
    candidates.map(dot),
  );
}
