"""Instance segmentation: a mask for each object."""

from otx_opt_tasks.instance_segmentation.task import InstanceSegmentationTask

__all__ = ["InstanceSegmentationTask"]
