"""Resolves the paths in annotation files to the images of the dataset.

Such a path is only compared with the listed files and never opened, so it cannot escape the dataset.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote

from nasmith.data.files import IMAGE_SUFFIXES, DataFile, get_suffix, normalize_name
from nasmith.data.source import parse_split_name
from nasmith.errors import DataError

PathKey = tuple[str, ...]

_ROLE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|anns?|xmls?|txts?|\.*")


def split_path(path: str) -> list[str]:
    """Return the components of a POSIX or Windows `path`."""
    return re.split(r"[/\\]", normalize_name(path.strip().encode(errors="replace").decode()))


def get_directory_key(parts: Sequence[str]) -> PathKey:
    """Return the case-folded `parts`, without those that only distinguish images from annotations."""
    return tuple(name for name in map(str.casefold, parts) if not _ROLE_DIRECTORY.fullmatch(name))


def infer_split(parts: Sequence[str]) -> int | None:
    """Return the last split that the path components `parts` name, or None if they name none."""
    return next((split for part in reversed(parts) if (split := parse_split_name(part)) is not None), None)


def _get_image_key(parts: Sequence[str]) -> PathKey:
    stem = parts[-1].rpartition(".")[0] if get_suffix(parts[-1]) in IMAGE_SUFFIXES else parts[-1]
    return (*get_directory_key(parts[:-1]), stem.casefold())


class ImageIndex:
    """An index of `images` by path, which ignores letter case, file extensions and role directories."""

    def __init__(self, images: Sequence[DataFile]) -> None:
        self.images = images
        self._by_key = defaultdict[PathKey, list[DataFile]](list)
        self._by_key_suffix = defaultdict[PathKey, list[DataFile]](list)
        for image in images:
            self._by_key[key := _get_image_key(image.parts)].append(image)
            for start in range(len(key)):
                self._by_key_suffix[key[start:]].append(image)

    def find_by_path(self, path: str, referrer: DataFile) -> DataFile | None:
        """Return the image that `referrer` names by `path`, which may be stale or from another machine."""
        return self._find(split_path(path), referrer) or self._find(split_path(unquote(path)), referrer)

    def find_by_stem(self, annotation_file: DataFile) -> DataFile | None:
        """Return the image that has the same stem as `annotation_file`."""
        return self._find([*annotation_file.parts[:-1], annotation_file.stem], annotation_file)

    def _find(self, parts: Sequence[str], referrer: DataFile) -> DataFile | None:
        """Return the image that best matches the path components `parts`, preferring one near `referrer`."""
        key = _get_image_key(parts)
        suffix_matches = filter(None, (self._by_key_suffix.get(key[start:]) for start in range(len(key))))
        matches = self._by_key.get(get_directory_key(referrer.parts[:-1]) + key) or next(suffix_matches, None)
        if not matches or len(matches) == 1:
            return matches[0] if matches else None
        split = infer_split(referrer.parts)

        def score_match(image: DataFile) -> tuple[int, ...]:
            return (
                infer_split(image.parts[:-1]) == split,
                len(os.path.commonprefix([image.parts, referrer.parts])),  # noqa: RUF071
                _get_image_key(image.parts) == key or -len(_get_image_key(image.parts)),
                image.parts[-1] == parts[-1],
                image.stem == parts[-1],
                image.parts[-1].casefold() == parts[-1].casefold(),
            )

        best, second, *_ = sorted(matches, key=score_match, reverse=True)
        if score_match(best) == score_match(second):
            raise DataError(f"{referrer.name} could mean {best.name} or {second.name}; rename or remove one")
        return best

    def pair_files(
        self, annotation_files: Sequence[DataFile]
    ) -> tuple[dict[DataFile, DataFile], list[DataFile]]:
        """Return a mapping from images to `annotation_files` in image order, and the files with no image."""
        pairs: dict[DataFile, DataFile] = {}
        orphans = []
        for file in annotation_files:
            if (image := self.find_by_stem(file)) is None:
                orphans.append(file)
            elif (other := pairs.setdefault(image, file)) is not file:
                # One of the two may belong to a missing image with the same name in another directory.
                key = get_directory_key(image.parts[:-1])
                matches = [f for f in (other, file) if get_directory_key(f.parts[:-1]) == key]
                if len(matches) != 1:
                    raise DataError(f"both {other.name} and {file.name} describe {image.name}; remove one")
                pairs[image] = matches[0]
                orphans.append(file if matches[0] is other else other)
        return {image: pairs[image] for image in self.images if image in pairs}, orphans
