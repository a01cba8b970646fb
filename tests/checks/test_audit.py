import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.utils import _pair
from torch.nn.utils import parametrizations, prune

import maskconv
from maskconv.checks import audit


def masked(weight, mask):
    return weight if mask is None else weight * mask


def product(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    return F.conv2d(input, masked(weight, mask), bias, stride, padding, dilation, groups)


def unfolded(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    columns = F.unfold(input, weight.shape[2:], dilation, padding, stride).unflatten(1, (groups, -1))
    output = (masked(weight, mask).flatten(1).unflatten(0, (groups, -1)) @ columns).flatten(1, 2)
    reach = _pair(dilation)[0] * (weight.shape[2] - 1)
    output = output.unflatten(2, ((input.shape[2] + 2 * _pair(padding)[0] - reach - 1) // _pair(stride)[0] + 1, -1))
    return output if bias is None else output + bias[:, None, None]


def fourier(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    (top, left), (down, across), (row_gap, column_gap) = _pair(padding), _pair(stride), _pair(dilation)
    input = F.pad(input, (left, left, top, top))
    height, width = (weight.shape[2] - 1) * row_gap + 1, (weight.shape[3] - 1) * column_gap + 1
    kernel = weight.new_zeros(*weight.shape[:2], height, width)
    kernel[..., ::row_gap, ::column_gap] = masked(weight, mask)
    size = input.shape[2:]
    signal = torch.fft.rfft2(input).unflatten(1, (groups, -1))
    response = torch.fft.rfft2(kernel, size).conj().unflatten(0, (groups, -1))
    output = torch.fft.irfft2(torch.einsum("ngihw,goihw->ngohw", signal, response).flatten(1, 2), size)
    output = output[..., : size[0] - height + 1 : down, : size[1] - width + 1 : across]
    return output if bias is None else output + bias[:, None, None]


class Copied(torch.autograd.Function):
    """Has the three faults of the Function that is passed around in forums."""

    @staticmethod
    def forward(ctx, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
        ctx.save_for_backward(input, weight, bias, mask)
        ctx.geometry = stride, padding, dilation, groups
        return F.conv2d(input, masked(weight, mask), None, *ctx.geometry)

    @staticmethod
    def backward(ctx, gradient):
        input, weight, bias, mask = ctx.saved_tensors
        grad_input = nn.grad.conv2d_input(input.shape, weight, gradient, *ctx.geometry)
        grad_weight = masked(nn.grad.conv2d_weight(input, weight.shape, gradient, *ctx.geometry), mask)
        grad_bias = None if bias is None else gradient.sum((0, 2, 3))
        return grad_input, grad_weight, None, grad_bias, None, None, None, None


def hand_written(fault=None):
    class Convolution(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight, bias, stride, padding, dilation, groups, mask=None):
            ctx.save_for_backward(input, weight, mask)
            Convolution.last_input = input
            ctx.geometry = stride, padding, dilation, groups
            return product(input, weight, bias, *ctx.geometry, mask)

        @staticmethod
        def backward(ctx, gradient):
            input, weight, mask = ctx.saved_tensors
            used = weight if fault == "unmasked weight" else masked(weight, mask)
            used = used.flip(2, 3) if fault == "flipped" else used
            input = Convolution.last_input if fault == "shared state" else input
            gradient = torch.ones_like(gradient) if fault == "ones" else gradient
            grad_input = nn.grad.conv2d_input(input.shape, used, gradient, *ctx.geometry)
            grad_weight = nn.grad.conv2d_weight(input, weight.shape, gradient, *ctx.geometry)
            grad_weight = grad_weight if fault == "unmasked gradient" else masked(grad_weight, mask)
            grad_weight = grad_weight / len(input) if fault == "mean" else grad_weight
            grad_input = -grad_input if fault == "sign" else grad_input
            grad_bias = gradient[0].sum((1, 2)) if fault == "first sample" else gradient.sum((0, 2, 3))
            grad_bias = grad_bias if ctx.needs_input_grad[2] else None
            if fault == "wrong flag" and not ctx.needs_input_grad[0]:
                grad_weight = None
            if fault == "overwrites":
                gradient.zero_()
            if fault == "slot":
                return grad_input, grad_weight, None, grad_bias, None, None, None, None
            return grad_input, grad_weight, grad_bias, None, None, None, None, None

    return Convolution


def altered(**changes):
    """`product`, with some arguments replaced by functions of all of them."""

    def function(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
        given = dict(locals())
        given.pop("changes")
        return product(**given | {name: change(given) for name, change in changes.items()})

    return function


def zeroes_weight(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    if mask is not None:
        weight.data.mul_(mask)
    return product(input, weight, bias, stride, padding, dilation, groups, mask)


def wrong_in_float32(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    return product(
        input, weight, None if input.dtype == torch.float32 else bias, stride, padding, dilation, groups, mask
    )


def wrong_when_strided_and_grouped(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    output = product(input, weight, bias, stride, padding, dilation, groups, mask)
    return output.roll(1, 1) if groups > 1 and stride != 1 else output


class OwnLayer(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("mask", torch.ones_like(self.weight))

    def forward(self, input):
        return self._conv_forward(input, self.weight * self.mask, self.bias)


class ZeroPadded(OwnLayer):
    def forward(self, input):
        return product(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups, self.mask)


class Stale(OwnLayer):
    def forward(self, input):
        first = self.__dict__.setdefault("first_mask", self.mask.clone())
        return self._conv_forward(input, self.weight * first, self.bias)


class Frozen(OwnLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight.requires_grad = False


class BuiltWithMask(nn.Conv2d):
    def __init__(self, *args, mask, **kwargs):
        super().__init__(*args, **kwargs)
        prune.custom_from_mask(self, "weight", mask)


FAULTS = {
    # name: the subject, the wrong quantity, a word of the configuration, the cause
    "unmasked weight": (hand_written("unmasked weight"), "input gradient", "mask", "uses the unmasked weight"),
    "unmasked gradient": (hand_written("unmasked gradient"), "weight gradient", "mask", "gradient is not masked"),
    "slot": (hand_written("slot"), "exception", "bias", "wrong slot"),
    "mean": (hand_written("mean"), "weight gradient", "input (2, 1,", "gradient is scaled by 1/batch"),
    "sign": (hand_written("sign"), "input gradient", "input (1, 1,", "wrong sign"),
    "flipped backward": (hand_written("flipped"), "input gradient", "2, 2)", "kernel is flipped in the backward"),
    "ones": (hand_written("ones"), "input gradient", "input (1, 1,", "all ones"),
    "first sample": (hand_written("first sample"), "bias gradient", "bias", "first sample only"),
    "wrong flag": (hand_written("wrong flag"), "weight gradient", "for weight only", "not computed"),
    "overwrites": (hand_written("overwrites"), "changed input", "input (1, 1,", "grad_output is modified"),
    "shared state": (hand_written("shared state"), "weight gradient", "another call between", None),
    "no bias": (altered(bias=lambda a: None), "output", "bias", "bias is ignored"),
    "no mask": (altered(mask=lambda a: None), "output", "mask", "mask is ignored"),
    "inverted": (altered(mask=lambda a: None if a["mask"] is None else ~a["mask"]), "output", "mask", "inverted"),
    "no dilation": (altered(dilation=lambda a: 1), "output", "dilation=2", "dilation is ignored"),
    "no stride": (altered(stride=lambda a: 1), "output", "stride=2", "stride is ignored"),
    "no padding": (altered(padding=lambda a: 0), "output", "padding=1", "padding is ignored"),
    "no groups": (altered(groups=lambda a: 1), "exception", "groups=2", "groups is ignored"),
    "swapped stride": (altered(stride=lambda a: _pair(a["stride"])[::-1]), "output", "stride=(2, 1)", "swapped"),
    "flipped": (
        altered(weight=lambda a: masked(a["weight"], a["mask"]).flip(2, 3), mask=lambda a: None),
        "output",
        "2, 2)",
        "kernel is flipped",
    ),
    "detached": (altered(input=lambda a: a["input"].detach()), "input gradient", "input (1, 1,", "not computed"),
    "slightly off": (altered(input=lambda a: a["input"] * 1.002), "output", "input (1, 1,", "scaled by 1.002"),
    "no graph": (torch.no_grad()(product), "input gradient", "input (1, 1,", "detached from the graph"),
    "zeroes weight": (zeroes_weight, "changed input", "mask", "weight is modified in place"),
    "float32 only": (wrong_in_float32, "output", "bias", "bias is ignored"),
    "two features": (wrong_when_strided_and_grouped, "output", "groups=", None),
    "padding mode": (ZeroPadded, "output", "padding_mode='reflect'", "padding_mode is ignored"),
    "stale": (Stale, "output", "after a call", "mask is stale"),
    "frozen": (Frozen, "weight gradient", "input (1, 1,", "not computed"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_one_fault_is_one_finding_with_its_place_and_cause(name):
    subject, quantity, place, cause = FAULTS[name]
    report = audit(subject)
    assert not report.ok
    assert not report
    assert len(report.findings) == 1, str(report)
    (finding,) = report.findings
    assert finding.quantity == quantity, str(report)
    assert place in finding.where, str(report)
    assert finding.cause is None if cause is None else cause in (finding.cause or ""), str(report)


@pytest.mark.parametrize("subject", [Copied, Copied.apply])
def test_the_copied_function_has_three_findings(subject):
    report = audit(subject)
    causes = sorted(finding.cause.partition(":")[0] for finding in report.findings)
    assert causes == [
        "a gradient is returned in the wrong slot",
        "bias is ignored",
        "input gradient uses the unmasked weight",
    ], str(report)
    assert sorted(finding.when for finding in report.findings) == [*["only with a bias"] * 2, "only with a mask"]
    assert "Audit of Copied: FAILED with 3 findings" in str(report)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("subject", [product, unfolded, fourier])
def test_other_ways_to_convolve_pass(subject, seed):
    assert (report := audit(subject, seed=seed)), str(report)


@pytest.mark.parametrize(
    "subject", [maskconv.masked_conv2d, maskconv.MaskedConv2d, maskconv.MaskedConv1d, OwnLayer, BuiltWithMask]
)
def test_sound_subjects_pass_with_nothing_left_out(subject):
    report = audit(subject)
    assert report.ok, str(report)
    assert report.not_checked == ()


def test_three_dimensions():
    assert (report := audit(maskconv.masked_conv3d, dims=3)), str(report)


@pytest.mark.parametrize(
    ("subject", "not_checked"),
    [
        (F.conv2d, ("mask",)),
        (nn.Conv2d, ("mask",)),
        (lambda *args, **kwargs: product(*args, **kwargs), ()),
        (lambda x, w, m, b, **kwargs: F.conv2d(x, w * m, b, **kwargs), ()),
        (
            lambda image, kernel, offset: F.conv2d(image, kernel, offset),
            ("stride", "padding", "dilation", "groups", "mask"),
        ),
        (functools.partial(maskconv.masked_conv2d, gradient_rule=None), ()),
    ],
)
def test_signatures(subject, not_checked):
    report = audit(subject)
    assert report.ok, str(report)
    assert report.not_checked == not_checked


def test_a_function_for_float32_alone_passes():
    def refuses(input, *args, **kwargs):
        if input.dtype != torch.float32:
            raise TypeError("float32 only")
        return product(input, *args, **kwargs)

    def casts(input, weight, bias, *args, **kwargs):
        return product(input.float(), weight.float(), None if bias is None else bias.float(), *args, **kwargs)

    report = audit(refuses)
    assert report.ok, str(report)
    assert report.not_checked == ("float64 (raises TypeError)",)
    assert (report := audit(casts)), str(report)


def test_declared_arguments_are_listed_and_the_rest_still_checked():
    report = audit(altered(groups=lambda a: 1, bias=lambda a: None), unsupported=["groups", "float32"])
    assert [finding.cause for finding in report.findings] == ["bias is ignored"]
    assert "Not checked: groups, float32" in str(report)


def test_finite_differences_catch_a_forward_that_differs_without_gradients():
    report = audit(altered(mask=lambda a: a["mask"] if torch.is_grad_enabled() else None))
    (finding,) = report.findings
    assert "finite differences" in finding.detail


def test_a_function_that_always_fails_is_one_finding():
    (finding,) = audit(lambda input, weight: 1 / 0).findings
    assert "ZeroDivisionError" in finding.detail
    (finding,) = audit(lambda input, weight: None).findings
    assert "not a tensor" in finding.detail


def test_the_callers_modes_and_random_state_do_not_matter():
    states = torch.get_rng_state(), random.getstate()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (report := audit(OwnLayer)), str(report)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (nn.Conv2d(1, 1, 1), {}, r"audit\(Conv2d\)"),
        (3, {}, "function or a layer class"),
        (nn.ReLU, {}, "not built like"),
        (lambda input: input, {}, "an input and a weight"),
        (lambda input, weight, *, plan: input, {}, "needs an argument 'plan'"),
        (product, {"unsupported": "grups"}, "Choose from bias"),
        (product, {"unsupported": ["float32", "float64"]}, "nothing to check"),
        (product, {"dims": 4}, "1, 2 or 3"),
    ],
)
def test_bad_arguments(subject, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(subject, **options)


@pytest.mark.cuda
def test_on_cuda():
    assert (report := audit(maskconv.masked_conv2d, device="cuda")), str(report)
    assert len(audit(Copied, device="cuda").findings) == 3


def test_a_function_with_a_padding_mode_is_given_it():
    def padded(input, weight, padding=0, padding_mode="constant"):
        top, left = _pair(padding)
        return F.conv2d(F.pad(input, (left, left, top, top), padding_mode), weight)

    assert audit(padded).ok
    (finding,) = audit(lambda input, weight, padding=0, padding_mode="": padded(input, weight, padding)).findings
    assert finding.cause == "padding_mode is ignored"


def test_a_layer_with_square_kernels_only_can_say_so():
    class Square(nn.Conv2d):
        def __init__(self, inputs, outputs, size):
            super().__init__(inputs, outputs, (int(size), int(size)))

    assert not audit(Square).ok
    report = audit(Square, unsupported="kernel_size")
    assert report.ok
    assert "kernel_size" in report.not_checked


def test_an_exception_in_a_constructor_is_a_finding():
    class Broken(nn.Conv2d):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = self.weights.std()

    (finding,) = audit(Broken).findings
    assert finding.detail.startswith("the set-up raises AttributeError")


@pytest.mark.parametrize("function", [maskconv.masked_conv1d, F.conv3d])
def test_the_name_tells_the_dimensions(function):
    assert audit(function).ok


@pytest.mark.parametrize("subject", [nn.ConvTranspose2d, maskconv.masked_conv_transpose2d, F.conv_transpose1d])
def test_a_transposed_convolution_is_refused_rather_than_blamed(subject):
    with pytest.raises(TypeError, match="transposed"):
        audit(subject)


def test_no_copy_changes_device_and_precision_at_once():
    """From MPS, such a copy to float64 writes nothing."""
    targets = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                given = [*args[1:], *(kwargs or {}).values()]
                targets.add(
                    tuple(any(isinstance(v, kind) for v in given) for kind in (str | torch.device, torch.dtype))
                )
            return function(*args, **kwargs or {})

    with Watch():
        assert audit(lambda input, weight: F.conv2d(input, weight)).ok
    assert targets == {(True, False), (False, True)}


def scaled_if(condition):
    return altered(input=lambda a: 2 * a["input"] if condition(a) else a["input"])


@pytest.mark.parametrize(
    ("subject", "when"),
    [
        (hand_written("sign"), "even in a plain call, with no mask and no bias"),
        (wrong_when_strided_and_grouped, "only with a stride and groups"),
        (scaled_if(lambda a: a["groups"] > 1 or a["dilation"] != 1), "only with dilation, or with groups"),
    ],
)
def test_a_finding_says_when_it_applies(subject, when):
    (finding,) = audit(subject, unsupported=["float32", "bias", "mask"]).findings
    assert finding.when == when


def squared(input, weight, bias=None, stride=1, mask=None):
    return product(input.relu().square(), weight, bias, stride, mask=mask)


def wrong_slope(input, weight, bias=None, stride=1, mask=None):
    return product(input.relu() * input.relu().detach(), weight, bias, stride, mask=mask)


def squared_reference(x, w, b, stride):
    return F.conv2d(x.clamp(min=0) ** 2, w, b, stride)


class Gated(nn.Conv2d):
    def __init__(self, inputs, outputs, size):
        super().__init__(inputs, outputs, size, bias=False)
        self.gate = nn.Parameter(torch.randn(()))

    def forward(self, input):
        return super().forward(input) * self.gate.sigmoid()


class BadlyGated(Gated):
    def forward(self, input):
        return nn.Conv2d.forward(self, input) * (2 * self.gate - self.gate.detach()).sigmoid()


def test_the_quadratic_layer_passes_by_finite_differences():
    report = audit(maskconv.QuadraticConv2d)
    assert report.ok, str(report)
    assert "against finite differences" in report.coverage


def test_another_operation_is_told_to_give_a_reference():
    assert "give a reference" in str(audit(squared))
    assert "reference" not in str(audit(altered(bias=lambda a: None)))


@pytest.mark.parametrize("reference", ["differences", squared_reference])
def test_another_operation_and_its_faults(reference):
    def faults(subject):
        return [(finding.quantity, finding.cause) for finding in audit(subject, reference=reference).findings]

    assert faults(squared) == []
    assert [quantity for quantity, _ in faults(wrong_slope)] == ["input gradient"]
    assert faults(lambda x, w, b, mask=None: squared(x, w, None, mask=mask)) == [("output", "bias is ignored")]
    assert [cause for _, cause in faults(lambda x, w, mask=None: squared(x, w))] == ["mask is ignored"]


@pytest.mark.parametrize("reference", [None, Gated])
def test_a_layers_further_parameters_are_checked(reference):
    assert (report := audit(Gated, reference=reference)), str(report)
    assert [finding.quantity for finding in audit(BadlyGated, reference=reference).findings] == ["gate gradient"]


def test_an_error_of_the_reference_is_no_finding():
    with pytest.raises(ValueError, match="The reference raises ZeroDivisionError"):
        audit(product, reference=lambda input, weight: 1 / 0)


def conv_with(**members):
    return type("Layer", (nn.Conv2d,), members)


@pytest.mark.parametrize(
    "members",
    [
        {"_apply": lambda self, fn: nn.Module._apply(self, fn) and None},
        {"mask": property(lambda self: self.weight != 0)},
        {"mask": lambda self: None},
        {"set_mask": lambda self: None},
        {"set_mask": lambda self, sparsity: float(sparsity)},
    ],
)
def test_a_sound_layer_with_unusual_members_passes(members):
    report = audit(conv_with(**members), unsupported=["stride", "padding", "dilation", "groups", "padding_mode"])
    assert report.ok, str(report)


class Normalised(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        parametrizations.weight_norm(self)


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (Normalised, "computes its weight"),
        (conv_with(forward=lambda self, input, style: input), "more than an input"),
        (conv_with(to=lambda self, device: self), "says nothing about the layer"),
    ],
)
def test_a_layer_that_the_audit_cannot_drive_is_refused_rather_than_blamed(subject, message):
    with pytest.raises(TypeError, match=message):
        audit(subject)


def test_a_layer_that_masks_itself_is_not_said_to_have_been_given_a_mask():
    def forward(self, input):
        return self._conv_forward(input, self.weight * (self.weight > 0), self.bias)

    report = audit(conv_with(forward=forward), unsupported=["stride", "padding", "dilation", "groups", "bias"])
    assert "masks its weight by itself" in str(report)
    assert "that was given" not in str(report)
