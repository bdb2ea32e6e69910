"""A recipe, for `otx-opt recipe show`."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from otx_opt.modifiers.base import ScheduledModifier
from otx_opt.recipe.recipe import Recipe

_BAR = 16


def timeline_view(recipe: Recipe) -> Group:
    table, length = Table("When", "", "Modifier", box=None, padding=(0, 1)), recipe.max_epochs or 1
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for stage in recipe.active_stages:
        if recipe.is_staged:
            condition = f", if {stage.options.when.replace('_', ' ')}" if stage.options.is_conditional else ""
            table.add_row(Text(stage.name + condition, "bold"))
        rows = sorted(zip(stage.keys, stage.modifiers, strict=True), key=lambda pair: getattr(pair[1], "start", -1))
        for key, modifier in rows:
            when, bar = f"{stage.options.epochs} epochs" if modifier.trains and stage.options.epochs else "once", ""
            if isinstance(modifier, ScheduledModifier):
                first, last = (round(_BAR * min(epoch, length) / length) for epoch in (modifier.start, modifier.end))
                when = (
                    f"from {modifier.start:g}" if modifier.end_epoch < 0 else f"{modifier.start:g} to {modifier.end:g}"
                )
                bar = ("." * min(first, _BAR - 1) + "#" * max(last - first, 1)).ljust(_BAR, ".")
            table.add_row(when, bar, Text.assemble((stage.type_of(key), "bold"), " ", modifier.summary()))
    lasts = f" It lasts {recipe.max_epochs} epochs." if recipe.max_epochs else ""
    notes = (Text(f"Note: {note}") for note in recipe.options.notes)
    return Group(Text(f"The recipe '{recipe.options.name}' is valid.{lasts}"), table, *notes)
