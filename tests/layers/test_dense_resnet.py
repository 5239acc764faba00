"""With pretrained weights, a ResNet-18 through our convolutions gives PyTorch's logits."""

import hashlib
from http.client import HTTPException
from urllib.request import urlopen

import pytest
import torch
from safetensors.torch import load
from torch.nn import functional

import fusedrnn

URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


def fetched(url, sha256, path):
    """The file's bytes, which are kept at `path`. Only a file that cannot be reached skips the test."""
    if path.exists() and hashlib.sha256(data := path.read_bytes()).hexdigest() == sha256:
        return data
    try:
        with urlopen(url, timeout=30) as response:
            data = response.read()
    except (OSError, HTTPException) as error:
        pytest.skip(f"cannot fetch {url}: {error}")
    if (found := hashlib.sha256(data).hexdigest()) != sha256:
        pytest.fail(f"{url} has the SHA-256 {found}, and not {sha256}")
    path.write_bytes(data)
    return data


def test_a_download_with_the_wrong_hash_fails(tmp_path):
    source, kept = tmp_path / "source", tmp_path / "kept"
    source.write_bytes(b"other weights")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as outcome:
        fetched(source.as_uri(), SHA256, kept)
    assert outcome.type is pytest.fail.Exception
    assert not kept.exists()


@pytest.fixture(scope="module")
def weights(pytestconfig, tmp_path_factory):
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir("resnet18") if cache else tmp_path_factory.mktemp("resnet18")
    return load(fetched(URL, SHA256, folder / "model.safetensors"))


def resnet18(weights, x, convolve):
    def normalised(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(convolve(x, w, stride=stride, padding=w.shape[2] // 2), *statistics)

    x = functional.max_pool2d(normalised(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = normalised(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        shortcut = normalised(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (normalised(y, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize("algorithm", ["auto", "winograd"])
def test_logits_are_pytorchs(weights, algorithm):
    suited = []

    def ours(x, w, stride, padding):
        suited.append(w.shape[2] == 3 and stride == 1)
        chosen = algorithm if suited[-1] else "auto"
        return torch.from_numpy(fusedrnn.conv2d(x.numpy(), w.numpy(), stride, padding, chosen))

    # Noise at several scales, as in a photograph, so that the deep layers have something to respond to.
    generator = torch.Generator().manual_seed(0)
    noises = (torch.randn(2, 3, side, side, generator=generator) for side in (7, 28, 224))
    images = sum(functional.interpolate(noise, 224, mode="bilinear") for noise in noises)
    expected = resnet18(weights, images, functional.conv2d)
    difference = (resnet18(weights, images, ours) - expected).abs().max()
    print(f"{algorithm}: off by {difference:.1e}, in logits of up to {expected.abs().max():.1f}")
    assert (len(suited), sum(suited)) == (20, 13)
    assert (expected[0] - expected[1]).abs().max() > 0.1
    assert difference < 1e-3
