"""Maps each task's name to its implementation."""

from nasmith.tasks.base import Task
from nasmith.tasks.classification.task import Classification
from nasmith.tasks.detection.task import Detection
from nasmith.tasks.segmentation.task import Segmentation

TASKS: dict[str, Task] = {task.name: task for task in (Classification(), Detection(), Segmentation())}
