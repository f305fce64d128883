"""Crops the boxes of a YOLO dataset into one directory per class, keeping its splits.

python -m benchmarks.crops YOLO_DIRECTORY OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import yaml
from PIL import Image

MIN_SIZE = 32


def main(source: Path, target: Path) -> None:
    names = yaml.safe_load((source / "data.yaml").read_text())["names"]
    for path in sorted(source.glob("*/images/*")):
        split, image = path.parents[1], Image.open(path)
        for index, line in enumerate((split / "labels" / f"{path.stem}.txt").read_text().splitlines()):
            label, *box = line.split()
            x, y, width, height = (
                float(value) * size for value, size in zip(box, image.size * 2, strict=True)
            )
            if min(width, height) >= MIN_SIZE:
                (directory := target / split.name / names[int(label)]).mkdir(parents=True, exist_ok=True)
                crop = image.crop((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
                crop.save(directory / f"{path.stem}-{index}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
