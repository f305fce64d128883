import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nasmith.errors import DataError
from tests.data.samples import (
    create_id_png,
    get_classes_by_id,
    get_image_ids,
    get_split_sizes,
    prepare_dataset,
    write_columns,
    write_file,
    write_table,
)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    shards=st.lists(st.lists(st.sampled_from([-1, None, 0, 1, 2]), max_size=9), max_size=3),
    pattern=st.sampled_from(["data/train-{:05}-of-{:05}.parquet", "default/train/{}.parquet", "p{}.parquet"]),
    columns=st.tuples(st.sampled_from(["img", "image"]), st.sampled_from(["label", "labels", "fine_label"])),
    row_group_size=st.integers(1, 12),
)
def test_labeled_rows_keep_their_classes(tmp_path_factory, shards, pattern, columns, row_group_size):
    data = tmp_path_factory.mktemp("case") / "data"
    names, shards, expected = ["zebra", "ant", "moth", "unseen"], [*shards, [0, 1] * 3], {}
    for shard, labels in enumerate(shards):
        path = data / pattern.format(shard, len(shards))
        write_table(
            path, pa.array(labels, pa.int64()), 20 * shard, names, columns, row_group_size=row_group_size
        )
        expected |= {
            20 * shard + row: names[label] for row, label in enumerate(labels) if label not in (-1, None)
        }
    dataset = prepare_dataset(data)
    assert dataset.summary.classes == names
    assert get_classes_by_id(dataset) == expected
    assert ("without a label" in dataset.summary.repairs[0]) == (len(expected) < sum(map(len, shards)))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["dog", "cat"], ["cat", "dog"]),
        ([10, 2], ["2", "10"]),
        ([1, -1], ["-1", "1"]),
        ([1.0, 0.0], ["0", "1"]),
        ([True, False], ["False", "True"]),
    ],
)
@pytest.mark.parametrize("name", ["test.parquet", "0af3"])
def test_single_file_without_metadata_infers_classes(tmp_path, labels, classes, name):
    write_table(tmp_path / name, labels * 3)
    dataset = prepare_dataset(tmp_path / name)
    assert dataset.summary.classes == classes
    assert get_classes_by_id(dataset) == dict(enumerate(classes[::-1] * 3))


def test_splits_are_preserved_and_classes_matched_by_name(data_directory):
    write_table(data_directory / "train.parquet", [0, 1], 0, ["a", "b"])
    write_table(data_directory / "validation.parquet", [0, 1], 2, ["b", "a"])
    write_table(data_directory / "test.parquet", [0, 1], 4, ["a", "b"])
    dataset = prepare_dataset(data_directory)
    assert [sorted(get_image_ids(split)) for split in dataset.splits.values()] == [[0, 1], [2, 3], [4, 5]]
    assert get_classes_by_id(dataset) == dict(enumerate("abbaab"))
    assert dataset.summary.repairs == dataset.summary.notes == []


@pytest.mark.parametrize("columns", [("image", "label"), ("image",)])
def test_unlabeled_test_split_is_replaced(data_directory, columns):
    write_table(data_directory / "train.parquet", [0, 1] * 10)
    write_table(data_directory / "test.parquet", [-1] * 5, 100, columns=columns)
    summary = prepare_dataset(data_directory).summary
    assert get_split_sizes(summary) == [16, 2, 2]
    assert summary.repairs == ["Excluded 5 rows without a label, in test.parquet."]


def test_duplicate_class_names_are_disambiguated(data_directory):
    write_table(data_directory / "train.parquet", [0, 1, 2] * 3, names=["crane", "owl", "crane"])
    assert prepare_dataset(data_directory).summary.classes == ["crane (0)", "owl", "crane (2)"]


def test_missing_shards_and_unknown_splits_are_reported(data_directory):
    write_table(data_directory / "train-00000-of-00002.parquet", [0, 1] * 3)
    write_table(data_directory / "extra.parquet", [0, 1] * 3, 50)
    summary = prepare_dataset(data_directory).summary
    assert get_split_sizes(summary) == [2, 2, 2]
    assert "extra.parquet" in summary.repairs[0] and "train has 1 of 2" in summary.repairs[1]


def test_image_paths_are_not_opened(data_directory, tmp_path):
    write_file(tmp_path / "secret.png", create_id_png(99))
    cells = [{"bytes": create_id_png(n), "path": None} for n in range(6)]
    cells.append({"bytes": None, "path": str(tmp_path / "secret.png")})
    write_columns(data_directory / "d.parquet", {"image": cells, "label": [0, 1] * 3 + [0]})
    dataset = prepare_dataset(data_directory)
    assert 99 not in get_classes_by_id(dataset)
    assert dataset.summary.repairs[0].startswith("Skipped d.parquet row 6: it contains no image bytes")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"], "label": [0]}, "no column `image`.*text, label"),
        ({"image": [b"x"], "caption": ["a"]}, "no column `label`"),
        ({"image": [b"x"], "labels": [[0, 1]]}, r"contains \[0, 1\]"),
        ({"image": [b"x"], "label": [0.5]}, "contains 0.5"),
        ({"image": [b"x"], "label": [-1]}, "has a label"),
        ({"image": [b"x"], "objects": [{"bbox": [[0, 0, 1, 1]]}]}, "not a classification set.*detection"),
        ({"image": [b"x"], "label": [b"x"]}, "not a classification set.*segmentation"),
    ],
)
def test_unusable_columns_raise(data_directory, columns, message):
    write_columns(data_directory / "train.parquet", columns)
    with pytest.raises(DataError, match=message):
        prepare_dataset(data_directory)


def test_label_out_of_range_raises(data_directory):
    write_table(data_directory / "train.parquet", [0, 2], names=["a", "b"])
    with pytest.raises(DataError, match="label 2, but names only 2"):
        prepare_dataset(data_directory)


def test_multiple_subsets_raise(data_directory):
    for subset in ("cropped", "full"):
        write_table(data_directory / subset / "train.parquet", [0, 1] * 3)
    with pytest.raises(DataError, match=r"several directories \(cropped, full\)"):
        prepare_dataset(data_directory)


def test_corrupt_file_raises(data_directory):
    write_file(data_directory / "train.parquet", b"version 1 of a large-file pointer")
    with pytest.raises(DataError, match=r"train\.parquet is not a readable Parquet file"):
        prepare_dataset(data_directory)
