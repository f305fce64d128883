"""The backbone space, on timm's tiny test architectures with locally generated weights."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import Random

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from nasmith.agents.moves import draw, select_starts
from nasmith.errors import NasmithError, SpecError
from nasmith.jobs.local_job import LocalJob
from nasmith.jobs.ranking import select_winner
from nasmith.schemas.cost import Limits
from nasmith.schemas.data import Problem
from nasmith.schemas.job_spec import JobSpec
from nasmith.schemas.trial import Trial
from nasmith.search.profiling import profile_network
from nasmith.space import make_space
from nasmith.training.linear_probe import run_linear_probe

FIXED_SIZE_MODEL = "test_vit3"


@pytest.fixture
def hub_requests(monkeypatch, tmp_path):
    """Point the hub client at an empty cache and a loopback hub that answers 403. Yield request paths."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            self.send_error(403)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 5)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield paths
        server.shutdown()


@pytest.fixture
def cache_weights(hub_requests, tmp_path):
    def write_weights(model):
        torch.manual_seed(0)
        weights, commit = timm.create_model(model).state_dict(), "0" * 40
        repository = tmp_path / f"models--{timm.get_pretrained_cfg(model).hf_hub_id.replace('/', '--')}"
        for name in ("refs", f"snapshots/{commit}"):
            (repository / name).mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        save_file(weights, repository / f"snapshots/{commit}/model.safetensors")
        return weights

    return write_weights


def create_space(*models, **settings):
    return make_space("backbone", {"models": models, **settings}, Problem(classes=7))


def create_encoding(model, cut=0, size=64):
    return {"model": model, "cut": cut, "size": size, "head": "wide" if cut else "own"}


def build_initialized_network(space, encoding):
    network = space.build(encoding)
    space.initialize(network, encoding)
    return network.eval()


@pytest.mark.parametrize(("cut", "size"), [(0, 128), (1, 33), (2, 100)])
def test_cost_equals_count_of_real_forward_pass(cut, size):
    space = create_space("mobilenetv3_small_100")
    encoding = create_encoding("mobilenetv3_small_100", cut, size)
    network = space.build(encoding).eval()
    with FlopCounterMode(display=False) as counter:
        network(torch.rand(1, 3, size, size))
    cost = space.cost(encoding)
    assert cost.macs == counter.get_total_flops() // 2
    assert cost.params == sum(parameter.numel() for parameter in network.parameters())


def test_baseline_labels_are_unique_for_two_tags_of_one_architecture():
    models = ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k", "resnet18.tv_in1k", "resnet18"]
    baselines = create_space(*models).baselines()
    assert list(baselines) == ["resnet18.a1_in1k", "efficientnet_b0", "resnet18.tv_in1k", "resnet18"]
    assert [designs[0].encoding["model"] for designs in baselines.values()] == models


def test_baselines_have_every_size_in_ascending_order():
    designs = create_space("resnet18", sizes=[128, 64, 96, 64], cuts=[1]).baselines()["resnet18"]
    encodings = [make_space(design.space, design.settings).parse(design.encoding) for design in designs]
    assert encodings == [create_encoding("resnet18", 0, size) for size in (64, 96, 128)]


@pytest.mark.parametrize("cut", [0, 1])
def test_initialize_loads_backbone_and_zeroes_classifier(cache_weights, cut):
    weights, space = cache_weights("test_efficientnet"), create_space("test_efficientnet")
    network = build_initialized_network(space, create_encoding("test_efficientnet", cut))
    assert torch.equal(network.backbone.conv_stem.weight, weights["conv_stem.weight"])
    logits = network.train()(torch.rand(2, 3, 64, 64))
    assert not logits.any()
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
    assert (network.head[-1] if cut else network.backbone.classifier).weight.grad.any()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("backbone", {"models": ["test_byobnet"]}), ("nas_fpn", {"backbone": "test_byobnet"})],
)
def test_cached_weights_load_without_request(cache_weights, hub_requests, name, settings):
    cache_weights("test_byobnet")
    make_space(name, settings).prefetch_weights()
    assert hub_requests == []


@pytest.mark.parametrize(
    ("name", "settings"), [("backbone", {"models": ["test_nfnet"]}), ("nas_fpn", {"backbone": "test_nfnet"})]
)
def test_download_error_keeps_cause(hub_requests, name, settings):
    with pytest.raises(NasmithError, match="neither cached nor downloadable") as raised:
        make_space(name, settings).prefetch_weights()
    assert any("test_nfnet" in path for path in hub_requests), raised.value
    assert raised.value.__cause__ and str(raised.value.__cause__)[:40] in str(raised.value)


@pytest.mark.parametrize(("cut", "size"), [(0, 64), (2, 96)])
def test_fixed_size_model_is_resized_and_matches_its_source(cache_weights, cut, size):
    cache_weights(FIXED_SIZE_MODEL)
    space, encoding = create_space(FIXED_SIZE_MODEL), create_encoding(FIXED_SIZE_MODEL, cut, size)
    assert space.cost(encoding).macs
    network = build_initialized_network(space, encoding)
    torch.nn.init.normal_((network.head[-1] if cut else network.backbone.head).weight)
    exec(space.source(encoding), scope := {"torch": torch, "nn": torch.nn})
    exported = scope["Network"]().eval()
    exported.load_state_dict(network.state_dict())
    images = torch.rand(2, 3, size, size)
    assert network(images).shape == (2, 7) and torch.equal(network(images), exported(images))


@pytest.mark.parametrize("model", ["mobilenetv4_conv_small", "resnet18", "test_convnext"])
def test_random_variants_have_exact_costs_and_round_trip(model):
    space, rng = create_space(model, sizes=[48, 75, 112]), Random(0)
    for encoding in (draw(space, rng) for _ in range(4)):
        assert space.parse(encoding) == encoding
        assert space.cost(encoding)[:3] == profile_network(space, encoding)[:3]


def test_dropped_blocks_keep_the_other_weights_and_export(cache_weights):
    weights, space = cache_weights("resnet18"), create_space("resnet18")
    encoding = space.parse(create_encoding("resnet18") | {"drop": {"layer2": 1, "layer3": 0}})
    assert encoding["drop"] == {"layer2": 1}
    state = build_initialized_network(space, encoding).backbone.state_dict()
    assert "layer2.1.conv1.weight" not in state and state["layer3.1.conv1.weight"].equal(
        weights["layer3.1.conv1.weight"]
    )
    exec(space.source(encoding), scope := {"torch": torch, "nn": torch.nn})
    scope["Network"]().backbone.load_state_dict(state)
    with pytest.raises(SpecError, match="layer2 is 2"):
        space.parse(create_encoding("resnet18") | {"drop": {"layer2": 2}})


@pytest.mark.parametrize("model", ["test_efficientnet", FIXED_SIZE_MODEL])
def test_center_crop_ignores_the_margin_at_equal_cost(model):
    space, whole = create_space(model), create_encoding(model)
    cropped = space.parse(whole | {"center": 0.85})
    assert space.parse(whole | {"center": 1}) == whole and space.key(cropped) != space.key(whole)
    assert space.get_input_spec(cropped).size == (76, 76)
    assert space.cost(cropped)[:2] == space.cost(whole)[:2] == profile_network(space, cropped)[:2]
    exec(space.source(cropped), scope := {"torch": torch, "nn": torch.nn})
    network, exported, images = space.build(whole).eval(), scope["Network"]().eval(), torch.rand(2, 3, 76, 76)
    exported.load_state_dict(network.state_dict())
    torch.testing.assert_close(exported(images), network(images[:, :, 6:70, 6:70]))


def test_starts_are_the_largest_within_the_limits():
    space = create_space("mobilenetv3_small_100", "resnet18")
    starts = select_starts(space, Limits(macs="25M"), space.cost)
    assert starts[0]["size"] == starts[3]["size"] < starts[1]["size"] == starts[2]["size"]
    assert [(len(s.get("drop", ())), s.get("center")) for s in starts] == [
        (0, None),
        (1, 0.85),
        (1, None),
        (0, 0.85),
    ]
    assert all(space.cost(start).macs <= 25e6 for start in starts)
    assert all(space.cost(start | {"size": start["size"] + 16}).macs > 25e6 for start in starts)


@pytest.fixture
def fine_tuning_job(cache_weights, digits):
    cache_weights("test_efficientnet")
    space = {"name": "backbone", "models": ["test_efficientnet"], "sizes": [32]}
    return LocalJob(JobSpec.parse({"data": str(digits), "space": space, "budget": {"trials": 1}}))


def test_training_changes_neither_frozen_layers_nor_statistics(fine_tuning_job):
    job, encoding = fine_tuning_job, create_encoding("test_efficientnet", size=32)
    trainer = job.create_trainer_factory().create_trainer(job.space, encoding, job.job.get_final_recipe(), 0)
    initial = {name: value.clone() for name, value in trainer.network.state_dict().items()}
    trainer.run(4)
    changed = {name for name, value in trainer.network.state_dict().items() if not value.equal(initial[name])}
    assert {"backbone.conv_head.weight", "backbone.bn2.bias", "backbone.classifier.weight"} <= changed
    assert not [
        name
        for name in changed
        if "running" in name or name.startswith(("backbone.conv_stem", "backbone.bn1"))
    ]
    (rebuilt := job.space.build(encoding)).load_state_dict(trainer.network.state_dict())
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(trainer.network.eval()(images), rebuilt.eval()(images))


def test_linear_probe_classifies_from_frozen_features(fine_tuning_job):
    factory, encoding = (
        fine_tuning_job.create_trainer_factory(),
        create_encoding("test_efficientnet", size=32),
    )
    assert not factory.fit_level(encoding, 0).weights
    trainer = factory.create_trainer(factory.space, encoding, factory.job.get_final_recipe(), 0)
    layers = torch.nn.Conv2d(3, 64, 5), torch.nn.ReLU(), torch.nn.AdaptiveMaxPool2d(3), torch.nn.Flatten()
    trainer.network = torch.nn.Sequential(*layers, torch.nn.Linear(576, 10))
    metrics = run_linear_probe(trainer, lambda _: None)
    assert metrics["accuracy"] > 0.3 and metrics["loss"] < 2.1


def test_probe_cannot_displace_the_first_model_but_fine_tuning_can(fine_tuning_job):
    space = create_space("test_efficientnet", "test_resnet")

    def select_number(*results):
        trials = [
            Trial(
                id="",
                job="",
                number=n,
                state="completed",
                encoding=create_encoding(model),
                key="",
                level=level,
                reward=reward,
            )
            for n, (model, level, reward) in enumerate(results)
        ]
        return select_winner(fine_tuning_job.spec, space, trials).number

    probes = ("test_resnet", 0, 0.9), ("test_efficientnet", 0, 0.5), ("test_efficientnet", 0, 0.6)
    assert select_number(*probes) == 2
    assert select_number(*probes, ("test_resnet", 1, 0.8), ("test_efficientnet", 1, 0.7)) == 3


def test_only_unavailable_default_models_are_omitted(cache_weights):
    cache_weights("mobilenetv3_small_100.lamb_in1k")
    settings, notes = make_space("backbone").restrict_to_available_weights()
    assert settings == {"models": ["mobilenetv3_large_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"]}
    assert len(notes) == 3 and "mobilenetv4_conv_small" in notes[0]
    assert create_space("resnet18", "test_nfnet").restrict_to_available_weights() == ({}, [])
