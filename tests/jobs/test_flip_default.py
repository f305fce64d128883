import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from nasmith.jobs.local_job import LocalJob
from nasmith.schemas.job_spec import JobSpec


@pytest.fixture(scope="module")
def arrow_directory(tmp_path_factory):
    """Class directories of arrowheads that point east and west."""
    directory, rng = tmp_path_factory.mktemp("arrows"), np.random.default_rng(0)
    for index in range(60):
        image = Image.fromarray(rng.integers(0, 60, (32, 32, 3), np.uint8))
        x, y, size = rng.integers((0, 0, 10), (16, 16, 16)).tolist()
        ImageDraw.Draw(image).polygon([(x, y), (x + size, y + size // 2), (x, y + size)], "white")
        class_directory = directory / ("east", "west")[index % 2]
        class_directory.mkdir(exist_ok=True)
        (ImageOps.mirror(image) if index % 2 else image).save(class_directory / f"{index}.png")
    return directory


@pytest.mark.parametrize(
    ("proxy_flip", "final_flip", "expected"),
    [(None, None, (False, False)), (True, None, (True, False)), (True, True, (True, True))],
)
def test_flip_is_measured_unless_the_job_sets_it(arrow_directory, proxy_flip, final_flip, expected):
    recipes = {"proxy": {"augment": {"flip": proxy_flip}}, "final": {"augment": {"flip": final_flip}}}
    job = LocalJob(JobSpec.parse({"data": str(arrow_directory), "space": "cell", **recipes}))
    assert (job.spec.proxy.augment.flip, job.spec.final.augment.flip) == expected
    assert ("'east' and 'west'" in job.dataset.summary.notes[-1]) == (final_flip is None)
