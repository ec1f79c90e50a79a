"""A small U-Net that removes noise from photographs."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.convert.onnx_inputs import FEW_SAMPLES, crops
from benchmarks.convert.onnx_recipes import Recipe, train

NOISE = 0.3


def _conv(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect", bias=False)
    return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(0.2))


def _block(inputs, outputs):
    return nn.Sequential(_conv(inputs, outputs), _conv(outputs, outputs))


class UNet(nn.Module):
    """It goes up in both of the usual ways: by transposed convolution and by resizing."""

    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList([_block(3, 16), _block(16, 32), _block(32, 64)])
        self.bottom = _block(64, 128)
        resize = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(64, 32, 1))
        self.ups = nn.ModuleList(
            [nn.ConvTranspose2d(128, 64, 2, 2), resize, nn.ConvTranspose2d(32, 16, 2, 2)]
        )
        self.decoders = nn.ModuleList([_block(128, 64), _block(64, 32), _block(32, 16)])
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skips = []
        for encoder in self.encoders:
            skips.append(encoder(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def _noisy(images):
    return images + NOISE * torch.randn_like(images)


def _run(model, sample):
    return (model(sample["noisy"]),)


def unet():
    """Trained here, briefly. It predicts the whole image, so no residual hides its errors."""
    torch.manual_seed(0)
    model = UNet()
    images = torch.cat(list(crops(64, 64, 64)))

    def loss():
        clean = images[torch.randint(len(images), (4,))]
        return F.mse_loss(model(_noisy(clean)), clean)

    train(model, loss, steps=200, learning_rate=3e-3)
    samples = [{"noisy": _noisy(image)} for image in crops(128, 128, FEW_SAMPLES)]
    return Recipe(model, _run, samples, {"noisy": {}}, {"denoised": {}})
