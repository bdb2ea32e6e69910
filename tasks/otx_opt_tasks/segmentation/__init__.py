"""Semantic segmentation."""

from otx_opt_tasks.segmentation.task import SegmentationTask

__all__ = ["SegmentationTask"]
