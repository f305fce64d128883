"""CPU seconds and peak memory to find near-duplicates and assign splits, on synthetic thumbnails.

`copies`: a tenth of the images are noisy copies of others. `alike`: all images are noisy copies of one.
A tenth of the images are a predefined test split, and the validation split is created.
"""

import argparse
import resource
import time

import numpy as np

from nasmith.data.arrays import Indices
from nasmith.data.duplicates.holdout import assign_splits
from nasmith.data.duplicates.index import DuplicateIndex
from nasmith.data.duplicates.signatures import THUMBNAIL_SIZE, SignatureBuilder, Signatures
from nasmith.data.images import create_file_reader
from nasmith.data.source import TEST, TRAIN, VAL, Source

BATCH_SIZE = 1000
NOISE_LEVELS = 40


def generate_signatures(originals: Indices) -> Signatures:
    """Image i is image `originals[i]` plus noise. An original is in the same batch, or is image 0."""
    rng, builder = np.random.default_rng(0), SignatureBuilder(len(originals))
    shape = (BATCH_SIZE, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
    for start in range(0, len(originals), BATCH_SIZE):
        sources = originals[start : start + BATCH_SIZE]
        scenes = np.random.default_rng([1, sources[0]]).integers(0, 256 - NOISE_LEVELS, shape, np.uint8)
        thumbnails = scenes[sources % BATCH_SIZE] + rng.integers(0, NOISE_LEVELS, shape, np.uint8)
        for index, thumbnail in enumerate(thumbnails, start):
            builder.add_thumbnail(index, thumbnail.tobytes())
    builder.flush_batch()
    return builder.signatures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=int, default=1_000_000, help=f"rounded down to a multiple of {BATCH_SIZE}"
    )
    parser.add_argument("--case", choices=["copies", "alike"], default="copies")
    arguments = parser.parse_args()
    indices = np.arange(arguments.images // BATCH_SIZE * BATCH_SIZE)
    originals = indices - (indices % 10 == 9) if arguments.case == "copies" else np.zeros_like(indices)
    predefined_splits = np.random.default_rng(2).choice([TRAIN, TEST], len(indices), p=[0.9, 0.1])
    source = Source(
        format="generated",
        classes=list("0123456789"),
        labels=originals // 10 % 10,
        splits=predefined_splits,
        read=create_file_reader([]),
        get_name=str,
    )

    start = time.process_time()
    signatures = generate_signatures(originals)
    print(f"generate {len(indices):,} signatures: {time.process_time() - start:.1f} CPU seconds")
    start = time.process_time()
    index = DuplicateIndex(source, indices, signatures, lambda: None)
    assignment = assign_splits(source, predefined_splits, index, {VAL: 0.1, TEST: 0.1}, 0)
    print(f"group and assign splits: {time.process_time() - start:.1f} CPU seconds")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    split_sizes = [int((assignment.splits == split).sum()) for split in (TRAIN, VAL, TEST)]
    print(f"split sizes: {split_sizes}, duplicates excluded: {assignment.duplicate_counts}")
    if arguments.case == "copies":
        recall = (index.groups == index.groups[originals])[originals != indices].mean()
        false_merge_count = (originals[index.groups] != originals).sum()
        print(f"copies grouped with their original: {recall:.3%}, false merges: {false_merge_count}")


if __name__ == "__main__":
    main()
