import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from nasmith.layout import Layout
from nasmith.models.layout_network import Concat, LayoutNetwork
from nasmith.training.cpu import batch_norm, layers
from nasmith.training.cpu.batch_norm import patch_batch_norms
from nasmith.training.cpu.concat import patch_concats
from nasmith.training.cpu.convolutions import patch_convolutions
from nasmith.training.cpu.layers import patch_layers


@pytest.mark.parametrize("size", [(9, 12), (1, 2)])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (5, 1), (5, 2), (3, 2), (7, 1)])
def test_depthwise_gradients_match_torch(kernel_size, stride, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(6, 6, kernel_size, stride, kernel_size // 2, groups=6, bias=False)
    x = torch.randn(3, 6, *size).contiguous(memory_format=torch.channels_last).requires_grad_()

    def compute_output_and_gradients():
        y = conv(x)
        return y, *torch.autograd.grad(y.sin().sum(), (x, conv.weight))

    expected = compute_output_and_gradients()
    patch_convolutions(conv)
    assert "Depthwise" in compute_output_and_gradients()[0].grad_fn.name()
    torch.testing.assert_close(compute_output_and_gradients(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("channels", [2, 4, 7, 12])
def test_narrow_strided_1x1_gradients_match_float64(channels):
    """Without the patch, this crashes the process on a CPU that has no AVX-512."""
    torch.manual_seed(0)
    reference = copy.deepcopy(conv := nn.Conv2d(channels, 2 * channels, 1, 2)).double()
    patch_convolutions(conv)
    x = torch.randn(22, channels, 32, 15).contiguous(memory_format=torch.channels_last).requires_grad_()
    actual, expected = (
        torch.autograd.grad(layer(inputs).sin().sum(), (inputs, *layer.parameters()))
        for layer, inputs in ((conv, x), (reference, x.double()))
    )
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-3, check_dtype=False)


LAYERS = {
    "Relu": nn.ReLU,
    "MaxPool3x3": lambda: nn.MaxPool2d(3, 1, 1, ceil_mode=True),
    "MaxPool2x2": lambda: nn.MaxPool2d(2, 2, ceil_mode=True),
    "AvgPool3x3": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
}
SHAPES = [(3, 16, 8, 8), (2, 5, 2, 6), (1, 40, 6, 2), (2, 1, 4, 4), (2, 70, 3, 7)]


@pytest.fixture(autouse=True)
def patch_all_sizes(monkeypatch):
    monkeypatch.setattr(layers, "MIN_VALUES", 0)
    monkeypatch.setattr(batch_norm, "MIN_VALUES", 0)


def to_kernel_input(x):
    return x.bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()


def assert_matches_float32(module, x):
    """Assert that the patched `module` matches float32, also in gradients and buffers. Return its output."""
    patch_layers(patched := copy.deepcopy(module))
    patch_batch_norms(patched)
    results = []
    for layer, inputs in ((patched, x), (module, x.float())):
        y = layer(inputs)
        grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y.dtype)
        results.append(
            [y, *torch.autograd.grad(y, (inputs, *layer.parameters()), grad_output), *layer.buffers()]
        )
    for actual, expected in zip(*results, strict=True):
        tolerance = 2e-2 if actual.dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance / 2, check_dtype=False)
    return results[0][0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LAYERS)
def test_patched_layer_matches_torch(name, shape):
    torch.manual_seed(0)
    distinct_values = torch.rand(shape).flatten(2).argsort().view(shape) / 8 - 1
    y = assert_matches_float32(LAYERS[name](), to_kernel_input(distinct_values))
    assert (y.grad_fn.name() == f"_{name}Backward") != (name == "MaxPool2x2" and shape[2] == 3)


@pytest.mark.parametrize("name", ["MaxPool2x2", "MaxPool3x3"])
def test_max_pool_propagates_gradient_once_for_ties(name):
    patch_layers(pool := LAYERS[name]())
    y = pool(x := to_kernel_input(torch.ones(2, 3, 4, 6)))
    y.sum().backward()
    assert x.grad.float().sum() == y.numel()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mean", [0, 200])
def test_patched_batch_norm_matches_torch(shape, mean):
    torch.manual_seed(0)
    norm, x = nn.BatchNorm2d(shape[1]), to_kernel_input(2 * torch.randn(shape) + mean)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    assert assert_matches_float32(norm, x).grad_fn.name() == "_BatchNormBackward"
    assert assert_matches_float32(norm.eval(), x).grad_fn.name() == "_BatchNormBackward"


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish, nn.SiLU])
def test_batch_norm_with_activation_matches_timm(activation, is_training):
    torch.manual_seed(0)
    norm = BatchNormAct2d(24, act_layer=activation).train(is_training)
    nn.init.normal_(norm.weight, std=2), nn.init.normal_(norm.bias)
    x = torch.randn(3, 24, 6, 10).contiguous(memory_format=torch.channels_last).requires_grad_()
    is_fused = assert_matches_float32(norm, x).grad_fn.name() == "_BatchNormBackward"
    assert is_fused == (activation is not nn.SiLU)


def test_layout_fuses_only_relus_that_are_sole_consumers():
    torch.manual_seed(0)
    layout = Layout((8, 8))
    x = layout.normed_conv(0, 16, 3)
    layout.classify(layout.append("add", x, layout.cell(layout.cell(x, 16, 3), 16, 3)), 5)
    images = torch.randn(4, 3, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_matches_float32(network := LayoutNetwork(layout.layers), images)
    patch_batch_norms(network)
    assert ["forward" in vars(relu) for relu in (network.relu1, network.relu2, network.relu3)] == [
        False,
        True,
        False,
    ]


def test_large_1x1_convolution_matches_torch():
    torch.manual_seed(0)
    patch_convolutions(patched := copy.deepcopy(conv := nn.Conv2d(160, 128, 1)))
    x = torch.randn(2, 160, 3, 4)
    assert "forward" in vars(patched)
    torch.testing.assert_close(patched(x), conv(x), atol=1e-4, rtol=1e-4)


def test_kernels_do_not_depend_on_or_change_the_thread_count():
    torch.manual_seed(0)
    patch_batch_norms(norm := nn.BatchNorm2d(24))
    x = torch.randn(5, 24, 6, 10).contiguous(memory_format=torch.channels_last).requires_grad_()
    original_count, gradients = torch.get_num_threads(), []
    for count in (2, 1, original_count):
        torch.set_num_threads(count)
        gradients += torch.autograd.grad(norm(x).square().sum(), x)
        assert torch.get_num_threads() == count
    assert gradients[0].equal(gradients[1])


@pytest.mark.parametrize(
    "create_layer", [*LAYERS.values(), lambda: nn.BatchNorm2d(3), lambda: BatchNormAct2d(3)]
)
def test_patched_layer_propagates_nan(create_layer):
    patch_layers(layer := create_layer())
    patch_batch_norms(layer)
    assert layer(to_kernel_input(torch.full((2, 3, 4, 4), torch.nan))).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_concat_gradients_are_channels_last(dtype, memory_format):
    patch_concats(concat := Concat())
    inputs = [to_kernel_input(torch.randn(2, width, 4, 5)).to(dtype) for width in (3, 1, 8)]
    grad_output = torch.randn(2, 12, 4, 5).to(dtype, memory_format=memory_format)
    gradients = torch.autograd.grad(concat(*inputs), inputs, grad_output)
    assert all(gradient.is_contiguous(memory_format=torch.channels_last) for gradient in gradients)
    assert torch.cat(gradients, 1).equal(grad_output)


def test_overridden_forward_is_not_patched():
    patch_layers(norm := BatchNormAct2d(3))
    assert norm(to_kernel_input(torch.randn(2, 3, 4, 4))).min() == 0
