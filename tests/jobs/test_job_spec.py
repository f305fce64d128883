import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nasmith.cli.inspect import parse_architecture
from nasmith.errors import SpecError
from nasmith.jobs.job_file import apply_assignments, read_job_file
from nasmith.jobs.validation import validate_job_spec
from nasmith.schemas.job_spec import JobSpec
from nasmith.search.reward import compute_reward
from nasmith.space import make_space
from nasmith.utils.yaml_loader import parse_yaml


def parse_job(**settings):
    return validate_job_spec(JobSpec.parse({"data": "x", **settings}))


@pytest.mark.parametrize("text", ["1.5M", "1500k", " 1.5 m ", "1,500,000", "1_500_000", "1.5e6", 1.5e6])
def test_count_formats_parse_to_the_same_value(text):
    assert parse_job(limits={"params": text}).limits.params == 1_500_000


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", "1 hour 30 min", "5400", 5400, "90M"])
def test_duration_formats_parse_to_the_same_value(text):
    assert parse_job(budget={"time": text}).budget.time == 5400


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"budgte": {}}, "budgte: unknown key"),
        ({"budget": {"trials": 0}}, "budget.trials"),
        ({"budget": {"trials": True}}, "budget.trials"),
        ({"budget": {"time": "10:00"}}, "not a duration"),
        ({"budget": {"time": "5ms"}}, "not a duration"),
        ({"limits": {"params": "1,5M"}}, "not a count"),
        ({"agent": {"name": "random", "alpha": 1}}, "agent.alpha: unknown key"),
        ({"agent": "tpe"}, "unknown agent 'tpe'"),
        ({"proxy": {"space": {"depth": 1}}}, "proxy.space.depth"),
        ({"space": {"name": "choices", "decisions": {"a": [1]}}}, "trainer: external"),
        ({"trainer": "external"}, "takes no `data`"),
        ({"data": None}, "`data` is missing"),
        ({"queue": ["residual", "nope"]}, "queue.1: unknown architecture"),
        ({"name": "a\x1b[2J"}, "name"),
    ],
)
def test_validate_job_spec_names_the_invalid_setting(settings, expected_message):
    with pytest.raises(SpecError, match=expected_message):
        parse_job(**settings)


def test_default_time_budget_applies_only_without_a_budget():
    assert parse_job().budget.time == 900
    assert parse_job(budget={"trials": 5}).budget.time is None


def test_field_docstrings_become_json_schema_descriptions():
    properties = JobSpec.model_json_schema()["$defs"]["Final"]["properties"]
    assert properties["lr"]["description"].startswith("The peak learning rate")  # inherited from `Recipe`
    assert properties["backbone"]["description"].endswith("depends on the time.")  # overridden


def test_job_settings_override_preset_per_key():
    spec = parse_job(preset="blockqnn", proxy={"epochs": 1}, space="nsc", agent="random")
    assert (spec.proxy.epochs, spec.proxy.lr, spec.space.settings["repeats"]) == (1, 0.001, 4)
    assert spec.agent.settings == {}
    assert JobSpec.parse(json.loads(spec.model_dump_json())) == spec


def test_blockqnn_preset_reward_matches_the_paper():
    space, reward = make_space("nsc"), parse_job(preset="blockqnn").reward
    value = compute_reward(reward, {"accuracy": 0.6}, 2 * 10**9, space, space.parse("block-qnn-s"))
    assert value == pytest.approx(60 - 1 - 8 * 0.459432)


VALID_YAML = "name: no\ndata: {path: cats}\nproxy:\n  lr: 1e-3\nbudget:\n  trials: 010\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", VALID_YAML.encode()),
        ("a.yaml", f"---\n\n{VALID_YAML}\nlimits:\n# end".replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.YML", VALID_YAML.encode("utf-16")),
        (
            "a.json",
            b'{\n\t"name":"no","data":{"path":"cats"},\n\t"proxy":{"lr":1e-3},"budget":{"trials":10}}',
        ),
    ],
)
def test_read_job_file_accepts_common_encodings_and_line_endings(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    expected = {"name": "no", "data": {"path": "cats"}, "proxy": {"lr": 0.001}, "budget": {"trials": 10}}
    assert read_job_file(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"seed: 1\nseed: 2", "line 2: seed is given twice"),
        (b"budget:\n\ttrials: 1", "line 2"),
        (b"name: caf\xe9", "not UTF-8"),
        (b"", "must hold keys"),
        (b"a: &a [*a]", "more than"),
        (b"[" * 5000, "cannot be read"),
        (b"a: !!python/object/apply:os.getpid []", "constructor"),
        (b"#" * 2**21, "over the limit"),
    ],
    ids=range(8),
)
def test_read_job_file_rejects_invalid_yaml(tmp_path, content, expected_message):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(SpecError, match=expected_message):
        read_job_file(tmp_path / "job.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_read_job_file_round_trips_json(tmp_path, encoding, ensure_ascii):
    expected = {"name": "caf\xe9 \U0001f408 \x85\x7f", "space": {"k" * 2000: 1e-7, "<<": [None, "1"]}}
    text = json.dumps(expected, indent="\t", ensure_ascii=ensure_ascii)
    (tmp_path / "job.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_job_file(tmp_path / "job.JSON") == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b'{"budget": {"trials": 1, "trials": 2}}', "trials is given twice"),
        (b'{"seed": 1\n "name": "a"}', "line 2, column 2: invalid JSON"),
        (b'{"name": "caf\xe9"}', "not UTF-8"),
        (b'{"name": "caf\\udce9"}', "unpaired surrogate"),
        (b'{"space": {"width": NaN}}', "not a finite number"),
        (b"[" * 300 + b"]" * 300, "nested more than"),
        (b"[" * 100_000, "cannot be read"),
    ],
    ids=range(7),
)
def test_read_job_file_rejects_invalid_json(tmp_path, content, expected_message):
    (tmp_path / "job.json").write_bytes(content)
    with pytest.raises(SpecError, match=expected_message):
        read_job_file(tmp_path / "job.json")


@pytest.mark.parametrize("keep_strings", [False, True])
def test_parse_yaml_joins_escaped_surrogate_pairs(keep_strings):
    assert parse_yaml(json.dumps("\U0001f408"), "--set name", keep_strings=keep_strings) == "\U0001f408"


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("!!bool maybe", "'maybe' is not a valid !!bool"),
        ("!!float ''", "'' is not a valid !!float"),
        ("!!int [1]", "expected a scalar"),
        ("!!map a", "expected a mapping"),
        ("!!timestamp soon", "!!timestamp is not supported"),
        ("!!binary /w==", "!!binary is not supported"),
        ('"\\UFFFFFFFF"', "cannot be read"),
    ],
)
def test_apply_assignments_rejects_invalid_yaml(value, expected_message):
    with pytest.raises(SpecError, match=f"--set seed.*{expected_message}"):
        apply_assignments({}, [f"seed={value}"])


YAML_TAGS = [
    "null",
    "bool",
    "int",
    "float",
    "str",
    "binary",
    "timestamp",
    "set",
    "omap",
    "pairs",
    "seq",
    "map",
    "merge",
    "value",
    "yaml",
]
YAML_TOKENS = [*"[]{},:?-=~'\"|\n", "<<", "&a", "*a", "a", "1", "1:1", ".nan", '"\\udce9"', "%YAML", "!"]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*(f"!!{tag}" for tag in YAML_TAGS), *YAML_TOKENS]), max_size=6))
def test_parse_yaml_returns_json_or_raises_spec_error(tokens):
    try:
        value = parse_yaml(" ".join(tokens), "source")
    except SpecError as error:
        assert str(error).startswith("source")
    else:
        assert json.dumps(value, ensure_ascii=False, allow_nan=False).encode()


def test_apply_assignments_overrides_job_file_settings():
    job = {"agent": {"name": "ppo", "lr": 1}, "space": "nsc", "data": "cats"}
    apply_assignments(job, ["agent.name=random", "space.width=8", "data.size=[32, 48]"])
    assert job == {
        "agent": {"name": "random"},
        "space": {"name": "nsc", "width": 8},
        "data": {"path": "cats", "size": [32, 48]},
    }


@pytest.mark.parametrize(
    "text", ["[[1,1,3,0,0],[2,7,0,0,0]]", "(1,1,3,0,0) (2,7,0,0,0)", "[(1, 1, 3, 0, 0), (2,7,0,0,0)]"]
)
def test_parse_architecture_accepts_json_and_tuple_notation(text):
    assert parse_architecture(text) == [[1, 1, 3, 0, 0], [2, 7, 0, 0, 0]]
