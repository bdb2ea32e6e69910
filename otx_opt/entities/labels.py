"""A model's classes, and OTX's label_schema.json."""

import colorsys
import json
import unicodedata
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from otx_opt.errors import InputError

_COLOR_KEYS = ("red", "green", "blue")
_PLACEHOLDERS = {"n/a", "background", "void", "unlabelled", "unlabeled", "ignore", "ignored"}


def label_key(name: str) -> str:
    """Equal for two spellings of one class: macOS decomposes accents, and people vary case and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("\0", " ").split())


@dataclass(frozen=True)
class LabelEntity:
    name: str
    description: str = ""
    color: tuple[int, ...] = field(default=(), compare=False)

    @property
    def is_placeholder(self) -> bool:
        """Whether it only fills a place among a model's outputs, so that nobody expects images of it."""
        return label_key(self.name) in _PLACEHOLDERS


@dataclass
class LabelSchemaEntity:
    """Classes in the order of the model's outputs."""

    labels: list[LabelEntity]
    domain: str = "CLASSIFICATION"
    multi_label: bool = False
    """An image may have any number of the classes."""

    @classmethod
    def from_labels(cls, labels: Iterable[str | LabelEntity]) -> Self:
        return cls([LabelEntity(label) if isinstance(label, str) else label for label in labels])

    @property
    def names(self) -> list[str]:
        return [label.name for label in self.labels]

    def color(self, index: int) -> tuple[int, ...]:
        return self.labels[index].color or self.hue(index)

    @staticmethod
    def hue(index: int) -> tuple[int, ...]:
        """Steps of the golden ratio keep neighbours far apart."""
        return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.65, 0.9))

    def to_json(self) -> str:
        created = datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
        all_labels = {
            str(index): {
                "_id": str(index),
                "name": label.name,
                "color": dict(zip(_COLOR_KEYS, self.color(index), strict=True)) | {"alpha": 255},
                "hotkey": "",
                "domain": self.domain,
                "creation_date": created,
                "is_empty": False,
                "is_anomalous": False,
                **({"description": label.description} if label.description else {}),
            }
            for index, label in enumerate(self.labels)
        }
        # OTX marks multi-label classification by giving each class a group of its own.
        members = [(label["name"], [id_]) for id_, label in all_labels.items()]
        groups = [
            {"_id": uuid.uuid4().hex[:24], "name": name, "label_ids": ids, "relation_type": "EXCLUSIVE"}
            for name, ids in (members if self.multi_label else [("from_label_list", list(all_labels))])
        ]
        tree = {"type": "tree", "directed": True, "nodes": [], "edges": []}
        schema = {"label_tree": tree, "label_groups": groups, "all_labels": all_labels}
        return json.dumps(schema, indent=4, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            schema = json.loads(text)
            if schema["label_tree"]["type"] != "tree":
                raise ValueError("label_tree.type must be 'tree'")
            groups = [group for group in schema["label_groups"] if group["relation_type"] == "EXCLUSIVE"]
            ids = [id_ for group in groups for id_ in group["label_ids"]]
            if len(groups) not in (1, len(ids)):
                raise ValueError("its classes form a hierarchy. Valid: one group, or a group for each class")
            ids.sort(key=lambda id_: (0, int(id_)) if id_.isdigit() else (1, id_))
            entries = [schema["all_labels"][id_] for id_ in ids]
            labels = [
                LabelEntity(
                    entry["name"],
                    entry.get("description", ""),
                    tuple(entry["color"][key] for key in _COLOR_KEYS),
                )
                for entry in entries
                if not entry.get("is_empty")
            ]
            return cls(labels, entries[0]["domain"] if entries else "NULL", multi_label=len(groups) > 1)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"Not a label schema in OTX's format: {error!r}.") from error
