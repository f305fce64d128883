"""Assigns decoded images to splits, and summarizes the resulting dataset."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nasmith.data.arrays import Indices, Size
from nasmith.data.boxes import Boxes, compute_box_fit
from nasmith.data.decoding import DecodingReport
from nasmith.data.duplicates.holdout import EXCLUDED, assign_splits
from nasmith.data.duplicates.index import DuplicateIndex
from nasmith.data.images import ImageRepair, get_white_level
from nasmith.data.masks import Masks
from nasmith.data.source import TEST, TRAIN, VAL, Source, format_names, pluralize_count
from nasmith.data.splits import compute_stratified_order, cut_splits
from nasmith.errors import DataError
from nasmith.schemas.data import SPLITS, DataSpec, DataSummary, SplitSummary

_MAX_LISTED_ERRORS = 50
_TOO_FEW_IMAGES = "There are too few distinct images to search on: a class needs three to fill every split."


class SplitPlan(NamedTuple):
    summary: DataSummary
    order: Indices
    """The source's image indices in storage order: train, then val, then test."""
    labels: Indices
    """In storage order, as is `boxes`."""
    boxes: Boxes | None
    masks: Masks | None
    """In the source's order."""


def plan_splits(
    source: Source, report: DecodingReport, spec: DataSpec, key: str, duplicates: DuplicateIndex | None
) -> SplitPlan:
    """Split and order the images of `source` that `report` lists as decoded, with the fractions in `spec`.

    `key` is the fingerprint for the summary. With `duplicates=None`, the result is that of cache
    version 1, which keeps only `report.groups` together.
    """
    valid = np.flatnonzero(report.groups >= 0)
    labels, given, groups = source.labels[valid], source.splits[valid], report.groups[valid]
    repairs = [*source.repairs, *_describe_image_repairs(source, report)]

    def report_conflicts(values: Indices, location: str) -> None:
        """Add a repair that lists the images whose `values` differ from those of their first copy."""
        conflicts = np.flatnonzero(values != values[np.searchsorted(valid, groups)])
        if pairs := [f"{source.get_name(valid[i])} = {source.get_name(groups[i])}" for i in conflicts]:
            subject = pluralize_count(len(pairs), "identical image")
            repairs.append(f"Kept {subject} found {location}: {format_names(pairs)}.")

    if not duplicates:
        report_conflicts(given, "in more than one split, which flatters the scores")
    if not source.class_boxes:
        _require_two_classes(source, report, labels[given == TRAIN])
        report_conflicts(labels, "in more than one class")
    if not source.has_class_indices:
        present_labels, labels = np.unique(labels, return_inverse=True)
        classes = [source.classes[label] for label in present_labels]
        source = replace(source, classes=classes, labels=np.searchsorted(present_labels, source.labels))

    fractions, seed = {VAL: spec.val_fraction, TEST: spec.test_fraction}, spec.split_seed
    missing_splits = {split: fraction for split, fraction in fractions.items() if split not in given}
    if duplicates:
        given_or_excluded = np.where(report.groups >= 0, source.splits, EXCLUDED)
        assignment = assign_splits(source, given_or_excluded, duplicates, fractions, seed)
        splits, duplicate_counts = assignment.splits[valid], assignment.duplicate_counts
        repairs += assignment.repairs
        source = replace(source, notes=[*source.notes, *assignment.notes])
    else:
        splits, duplicate_counts = cut_splits(labels, given, groups, missing_splits, seed), [0] * len(SPLITS)
    split_indices, class_boxes = [], source.class_boxes
    for split in (TRAIN, VAL, TEST):
        indices = valid[splits == split][compute_stratified_order(labels[splits == split], seed)]
        split_indices.append(class_boxes.order_by_class_coverage(indices) if class_boxes else indices)

    sources = source.by_task
    summary, *others = (
        _summarize_task(labeled, split_indices, duplicate_counts, missing_splits, report.size, key)
        for labeled in sources.values()
    )
    summary.repairs = [*repairs, *summary.repairs, *[_TOO_FEW_IMAGES] * (not all(map(len, split_indices)))]
    summary.others, order = others, np.concatenate(split_indices)
    boxes, masks = sources.get("detection", source).boxes, sources.get("segmentation", source).masks
    labels = sources.get("classification", source).labels
    return SplitPlan(summary, order, labels[order], boxes and boxes.take(order), masks)


def _summarize_task(
    source: Source,
    split_indices: list[Indices],
    duplicate_counts: list[int],
    new_splits: Collection[int],
    size: Size,
    key: str,
) -> DataSummary:
    """Summarize `source` with the images `split_indices`. `new_splits` were cut from the training data."""
    notes, repairs, summaries = list(source.notes), [], {}
    if teacher := source.teacher:
        notes.append(f"The {source.task} labels are model-labelled, by {teacher}, so there is no test score.")
    for split, (name, indices) in enumerate(zip(SPLITS, split_indices, strict=True)):
        boxes = source.class_boxes and source.class_boxes.take(indices)
        labels = boxes.labels if boxes else source.labels[indices]
        counts = np.bincount(labels, minlength=len(source.classes))
        box_count = len(labels) if source.boxes else 0
        summaries[name] = SplitSummary(
            images=len(indices),
            boxes=box_count,
            duplicates=duplicate_counts[split],
            per_class=counts.tolist(),
        )
        if teacher and split == TEST:
            continue
        if boxes and len(indices) and boxes.crowd.all():
            annotation_type = "boxes" if source.boxes else "labeled pixels"
            raise DataError(f"the {name} split has no {annotation_type}; label its images or remove it")
        absent_classes = format_names([source.classes[label] for label in np.flatnonzero(counts == 0)])
        if split in new_splits:
            notes.append(f"Cut a {name} split of {pluralize_count(len(indices))} from the training data.")
            if not counts.all():
                notes.append(
                    f"The {name} split lacks classes with too few distinct images: {absent_classes}."
                )
        elif not counts.all():
            repairs.append(f"Kept classes that have no image in the {name} split: {absent_classes}.")
    return DataSummary(
        task=source.task,
        format=source.format,
        classes=source.classes,
        splits=summaries,
        repairs=repairs,
        notes=notes,
        size=size,
        flip=source.flip,
        box_fit=compute_box_fit(source.boxes.take(split_indices[TRAIN]), size) if source.boxes else None,
        model_labelled_by=teacher,
        fingerprint=key,
    )


def _require_two_classes(source: Source, report: DecodingReport, train_labels: Indices) -> None:
    if len(names := [source.classes[label] for label in np.unique(train_labels)]) < 2:
        subject = f"only the class {names[0]}" if names else "no class"
        skipped = f", after skipping {report.format_errors(source)}" if report.errors else ""
        raise DataError(f"at least two classes are needed, but {subject} has training images{skipped}")


def _describe_image_repairs(source: Source, report: DecodingReport) -> Iterator[str]:
    """Yield a sentence for each broken image in `report`, up to a limit, and for each type of repair."""
    for index, error in list(report.errors.items())[:_MAX_LISTED_ERRORS]:
        yield f"Skipped {source.get_name(index)}: {error}."
    if len(report.errors) > _MAX_LISTED_ERRORS:
        yield f"Skipped {pluralize_count(len(report.errors) - _MAX_LISTED_ERRORS, 'more broken image')}."
    white_level = get_white_level(report.peak)
    for repair in ImageRepair:
        if names := [source.get_name(index) for index in report.repairs.get(repair, ())]:
            scale = f", with {white_level:g} as white" if repair is ImageRepair.HIGH_BIT_DEPTH else ""
            yield f"{repair.value.format(pluralize_count(len(names)))}{scale}: {format_names(names)}."
