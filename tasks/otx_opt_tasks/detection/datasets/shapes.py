"""What a task that needs more than boxes takes from each layout."""

from collections.abc import Sequence
from typing import Any, ClassVar

from otx_opt_tasks.detection.boxes import Shape


class ShapeReader:
    """Each method gives an object's shape, or None if it has none, and raises `ValueError` for a malformed one."""

    noun: ClassVar[str]
    coco_key: ClassVar[str]
    torch_key: ClassVar[str]
    takes_poses: ClassVar[bool] = False
    """Whether a YOLO line is a box and keypoints, and not a polygon."""

    def from_coco(self, record: dict[str, Any], category: dict[str, Any], size: tuple[int, int]) -> Shape | None:
        """`size` is the width and height that its coordinates count in."""
        raise NotImplementedError

    def from_yolo(self, values: Sequence[float], config: dict[str, Any], size: tuple[int, int]) -> Shape | None:
        """`values` follow the class in its line."""
        raise NotImplementedError

    def from_tensor(self, values: Any, box: Sequence[float], size: tuple[int, int]) -> Shape | None:
        """As torchvision has it."""
        raise NotImplementedError

    def counts(self, shape: Any) -> bool:
        """False for an object that need not be found."""
        return shape is not None
