"""The closing before-and-after table."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from otx_opt.entities.report import Report


def summary(report: Report) -> Group:
    accepted = report.verdict == "accepted"
    verdict = Text.assemble(("Accepted. ", "bold green") if accepted else ("Not met. ", "bold red"), report.reason)
    before, after = report.baseline, report.optimized
    if after is None or report.drop_interval is None:
        return Group(verdict)

    table = Table("", "Original", "Optimized" if accepted else "Nearest", "Change")
    for column in table.columns[1:]:
        column.justify = "right"
    low, high = report.drop_interval
    change = f"{after.score - before.score:+.2f} ({-high:+.2f} to {-low:+.2f})"
    table.add_row(report.metric, f"{before.score:.2f}", f"{after.score:.2f}", change)
    if test := report.test:
        name = f"test {report.metric}" + (" (repeat)" if test.repeat else "")
        table.add_row(name, f"{test.baseline:.2f}", f"{test.optimized:.2f}", f"{test.optimized - test.baseline:+.2f}")
    table.add_row(
        "latency" if report.objective == "latency" else "time per image",
        f"{before.latency_ms:.2f} ms",
        f"{after.latency_ms:.2f} ms",
        f"{report.speedup:.2f}x faster",
    )
    sizes = (f"{each.size_bytes / 1e6:.1f} MB" for each in (before, after))
    table.add_row("size", *sizes, f"{before.size_bytes / after.size_bytes:.1f}x smaller")
    steps = Text("Steps: " + "; ".join(step.technique for step in report.lineage()) + ".")
    return Group(table, steps, verdict)
