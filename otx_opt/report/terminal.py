"""The closing before-and-after table."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from otx_opt.entities.report import Report
from otx_opt.report.outcome import outcome_of


def summary(report: Report, folder: object = "FOLDER") -> Group:
    accepted, outcome = report.verdict == "accepted", outcome_of(report)
    verdict = Group(
        Text.assemble((f"{outcome.heading}. ", "bold green" if accepted else "bold red"), outcome.sentence),
        *[Text(outcome.statistics, "dim")] * bool(outcome.statistics),
        *(Text(f"{each.text}: {each.command(folder)}", overflow="ignore", no_wrap=True) for each in outcome.next_steps),
    )
    key_notes = [Text.assemble(("Note. ", "bold yellow"), note) for note in report.key_notes]
    before, after = report.baseline, report.optimized
    if after is None or report.drop_interval is None:
        return Group(*key_notes, verdict)

    table = Table("", "Original", "Optimized" if accepted else "Nearest", "Change")
    for column in table.columns[1:]:
        column.justify = "right"
    low, high = sorted(-each if report.higher_is_better else each for each in report.drop_interval)
    change = f"{after.score - before.score:+.2f} ({low:+.2f} to {high:+.2f})"
    table.add_row(report.metric, f"{before.score:.2f}", f"{after.score:.2f}", change)
    for name, drop in report.lineage()[-1].further_drops.items():
        table.add_row(Text(f"drop in {name}"), "", "", f"{drop:.2f} of {report.further_budgets[name]:g}")
    if test := report.test:
        name = f"test {report.metric}" + (" (repeat)" if test.repeat else "")
        table.add_row(name, f"{test.baseline:.2f}", f"{test.optimized:.2f}", f"{test.optimized - test.baseline:+.2f}")
    steps = Text("Steps: " + "; ".join(step.technique for step in report.lineage()) + ".")
    if report.speedup is None:
        return Group(table, *key_notes, verdict)
    table.add_row(
        "latency" if report.objective == "latency" else "time per image",
        f"{before.latency_ms:.2f} ms" + f" in {report.baseline_precision}" * (report.baseline_precision != "FP32"),
        f"{after.latency_ms:.2f} ms",
        f"{report.speedup:.2f}x" + ("" if report.budget_only else " faster"),
    )
    for path in report.paths:
        speed = f"{before.latency_ms / path.latency_ms:.2f}x"
        table.add_row(f"  {path.share:.0%} by {path.stage}", "", f"{path.latency_ms:.2f} ms", speed, style="dim")
    if report.baseline_precision != "FP32":
        over_fp32 = f"{report.speedup_over_fp32:.2f}x"
        table.add_row("  if pinned to FP32", f"{report.fp32_latency_ms:.2f} ms", "", over_fp32, style="dim")
    sizes = (f"{each.size_bytes / 1e6:.1f} MB" for each in (before, after))
    table.add_row("size", *sizes, f"{before.size_bytes / after.size_bytes:.1f}x smaller")
    for export in report.exports:
        kept = f"in {export.runtime}" if export.within_budget else "over budget, left out"
        table.add_row(f"export {export.name}", "", f"{export.score:.2f}", kept)
    return Group(table, steps, *key_notes, verdict)
