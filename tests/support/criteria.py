"""Builds the context of a criterion from label arrays, with no dataset on disk."""

from types import SimpleNamespace

from nasmith.tasks.criterion import CriterionContext


def create_context(num_classes, metric, **train_split):
    """Return a CPU context for `metric`, whose training split has the attributes in `train_split`."""
    summary = SimpleNamespace(classes=range(num_classes), box_fit=None)
    dataset = SimpleNamespace(summary=summary, splits={"train": SimpleNamespace(**train_split)})
    recipe = SimpleNamespace(images=None, label_smoothing=0, backbone="trained")
    return CriterionContext(dataset, "cpu", recipe, metric, {})
