"""Distinguishes the masks of a segmentation dataset from its images, and pairs them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from nasmith.data.files import DataFile
from nasmith.data.formats.image_index import infer_split
from nasmith.data.images import BrokenImageError, has_few_colors, read_image_bytes
from nasmith.errors import DataError

_MASK_WORD = (
    r"(annot(ation)?|mask|label(_?(train_?)?id)?|seg(mentation)?(class(aug)?|object|map)?|gt(fine)?"
    r"|ground.?truth|trimap)s?"
)
_IMAGE_WORD = r"((jpeg)?image|img|photo|leftimg8bit)s?"
_MASK_DIRECTORY = re.compile(rf"{_MASK_WORD}|ann(_dir)?", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile(rf"{_IMAGE_WORD}(_dir)?", re.IGNORECASE)
_MASK_HINT = re.compile(rf"{_MASK_WORD}(?![a-z])", re.IGNORECASE)
_MASK_AFFIX = re.compile(rf"([-_. ]({_MASK_WORD}|L))+$|^{_MASK_WORD}[-_. ]", re.IGNORECASE)
_IMAGE_AFFIX = re.compile(rf"[-_. ]({_IMAGE_WORD}|sat)$|^{_IMAGE_WORD}[-_. ]", re.IGNORECASE)
_ROLE_WORD = re.compile(rf"[-_. ]*({_MASK_WORD}|{_IMAGE_WORD}|^ann)(_dir)?(?![a-z])[-_. ]*", re.IGNORECASE)
_NON_SEMANTIC = re.compile(r"object|instance|visuali[sz]ation|_color\.", re.IGNORECASE)


def find_masks(files: Sequence[DataFile]) -> list[DataFile]:
    """Return the masks among the image `files`, or an empty list if they are not a segmentation dataset."""
    directories = {file.parts[:-1] for file in files}
    children = defaultdict[tuple[str, ...], set[str]](set)
    for directory in directories:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    mask_roots = {
        (*parent, name)
        for parent, names in children.items()
        if any(map(_IMAGE_DIRECTORY.fullmatch, names)) and any(map(_MASK_DIRECTORY.fullmatch, names))
        for name in filter(_MASK_DIRECTORY.match, names)
    }
    if mask_roots:
        mask_directories = {d for d in directories if any(d[: n + 1] in mask_roots for n in range(len(d)))}
        return [file for file in files if file.parts[:-1] in mask_directories]

    # Names are not sufficient: `mask/1.png` and `face/1.png` may be two classes. The pixels are checked too.
    depth = min((len(parent) for parent, names in children.items() if len(names) > 1), default=0)
    mask_directories = {parts for parts in directories if any(map(_MASK_HINT.search, parts[depth:]))}
    candidates = [f for f in files if _MASK_AFFIX.search(f.stem) or f.parts[:-1] in mask_directories]
    image_stems = set(map(_get_stem_key, set(files) - set(candidates)))
    paired = [file for file in candidates if _get_stem_key(file) in image_stems]
    if 4 * len(paired) < len(image_stems):
        return []
    sample = paired[:: len(paired) // 8 + 1]
    return candidates if 2 * sum(map(_resembles_mask, sample)) > len(sample) else []


def pair_masks(
    images: Sequence[DataFile], masks: Sequence[DataFile]
) -> tuple[dict[DataFile, DataFile], list[DataFile]]:
    """Return a mapping from `images` to `masks` in image order, and the masks that have no image."""
    by_path, by_stem = (defaultdict[object, list[DataFile]](list) for _ in range(2))
    for image in images:
        by_path[_get_directory_key(image), _get_stem_key(image)].append(image)
        by_stem[_get_stem_key(image)].append(image)
    pairs: dict[DataFile, DataFile] = {}
    orphans = []
    for mask in [mask for mask in masks if not _NON_SEMANTIC.search(mask.name)] or masks:
        directory, stem = _get_directory_key(mask), _get_stem_key(mask)
        inner_stem, split = stem.rpartition(".")[0], infer_split(directory)  # The mask may be 1.jpg.png.
        if not (matches := by_path[directory, stem] or by_path[directory, inner_stem]):
            matches = by_stem[stem] + by_stem[inner_stem]
            if split is not None:
                matches = [f for f in matches if infer_split(_get_directory_key(f)) in (split, None)]
        if len(matches) > 1:
            raise DataError(f"{mask.name} could belong to {matches[0].name} or {matches[1].name}; rename one")
        if not matches:
            orphans.append(mask)
        elif (other := pairs.setdefault(matches[0], mask)) is not mask:
            raise DataError(f"both {other.name} and {mask.name} are masks of {matches[0].name}; remove one")
    return {image: pairs[image] for image in images if image in pairs}, orphans


def _get_stem_key(file: DataFile) -> str:
    """Return the case-folded stem of `file`, without affixes such as `_mask` and `img_`."""
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", file.stem)).casefold()


def _get_directory_key(file: DataFile) -> tuple[str, ...]:
    """Return the case-folded directory of `file`, without the words that distinguish images from masks."""
    return tuple(filter(None, (_ROLE_WORD.sub("", name).casefold() for name in file.parts[:-1])))


def _resembles_mask(file: DataFile) -> bool:
    try:
        return has_few_colors(read_image_bytes(file))
    except BrokenImageError:
        return False
