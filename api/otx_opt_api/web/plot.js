// Score against latency, with the budget drawn in.

import { svg } from "./dom.js";

function axis(low, high, start, end, count) {
  const rough = (high - low) / count;
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const ticks = [];
  for (let tick = Math.ceil(low / step) * step; tick < high; tick += step) ticks.push(Number(tick.toFixed(6)));
  return Object.assign((value) => start + ((value - low) / (high - low)) * (end - start), { ticks });
}

export function plot({ metric, higher_is_better, budget, baseline, candidates }, chosen) {
  const [width, height, left] = [Math.min(document.body.clientWidth - 66, 894), 270, 44];
  const floor = baseline.score + (higher_is_better ? -budget : budget);
  const hasFloor = floor > 0 && floor < 100;
  const points = [baseline, ...candidates];
  const scores = [...points.map((each) => each.score), ...(hasFloor ? [floor] : [])];
  const margin = Math.max(0.15 * (Math.max(...scores) - Math.min(...scores)), 0.3);
  const x = axis(0, 1.15 * Math.max(...points.map((each) => each.latency_ms)), left, width - 8, width / 100);
  const y = axis(Math.min(...scores) - margin, Math.max(...scores) + margin, height - 40, 18, 5);
  const text = (content, across, down, anchor = "middle") => svg("text", { x: across, y: down, "text-anchor": anchor }, String(content));
  const rule = (score, kind) => svg("line", { x1: left, x2: width - 8, y1: y(score), y2: y(score), class: kind });
  const dot = (each) => {
    const kind = each.name === chosen ? "chosen" : each.within_budget ? "within" : "";
    const name = svg("title", {}, `${each.name}: ${each.score.toFixed(2)} at ${each.latency_ms.toFixed(2)} ms`);
    const circle = svg("circle", { cx: x(each.latency_ms), cy: y(each.score), r: kind === "chosen" ? 7 : 4.5, class: kind }, name);
    return [circle, kind === "chosen" && text("chosen", x(each.latency_ms), y(each.score) - 12)];
  };
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${metric} against latency, for ${candidates.length} candidates` },
    y.ticks.filter((tick) => tick >= 0 && tick <= 100).map((tick) => [rule(tick, "rule"), text(tick, left - 8, y(tick) + 4, "end")]),
    x.ticks.map((tick) => text(tick, x(tick), height - 22)),
    text(metric, 0, 11, "start"),
    text("ms per image", (width + left) / 2, height - 4),
    hasFloor && [rule(floor, "budget"), text("budget", width - 8, y(floor) + 15, "end")],
    svg("rect", { x: x(baseline.latency_ms) - 5, y: y(baseline.score) - 5, width: 10, height: 10 }),
    text("original", x(baseline.latency_ms), y(baseline.score) - 10),
    candidates.map(dot),
  );
}
