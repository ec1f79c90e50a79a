"""A detector with the neck and the head of YOLOv8n, on a pretrained ResNet-18."""

import random

import timm
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.convert.onnx_inputs import FEW_SAMPLES, PHOTOGRAPHS, crops
from benchmarks.convert.onnx_recipes import Recipe, train

CLASSES = 80
BINS = 16  # Each side of a box is a distribution over this many distances (DFL).
STRIDES = [8, 16, 32]


def _conv(inputs, outputs, kernel=1, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


def _branch(inputs, width, outputs, bias):
    last = nn.Conv2d(width, outputs, 1)
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(_conv(inputs, width, 3), _conv(width, width, 3), last)


class C2f(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.width = outputs // 2
        self.first, self.last = _conv(inputs, outputs), _conv(3 * self.width, outputs)
        self.bottleneck = nn.Sequential(*(_conv(self.width, self.width, 3) for _ in range(2)))

    def forward(self, *inputs):
        left, right = self.first(torch.cat(inputs, 1)).split(self.width, 1)
        return self.last(torch.cat([left, right, self.bottleneck(right)], 1))


class Neck(nn.Module):
    """SPPF, then a path from coarse to fine and one back."""

    def __init__(self):
        super().__init__()
        self.before_pools, self.after_pools = _conv(512, 128), _conv(4 * 128, 256)
        self.up4, self.up3 = C2f(256 + 256, 128), C2f(128 + 128, 64)
        self.shrink3, self.shrink4 = _conv(64, 64, 3, 2), _conv(128, 128, 3, 2)
        self.down4, self.down5 = C2f(64 + 128, 128), C2f(128 + 256, 256)

    def forward(self, p3, p4, p5):
        pools = [self.before_pools(p5)]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        p5 = self.after_pools(torch.cat(pools, 1))
        p4 = self.up4(F.interpolate(p5, scale_factor=2.0), p4)
        p3 = self.up3(F.interpolate(p4, scale_factor=2.0), p3)
        p4 = self.down4(self.shrink3(p3), p4)
        return p3, p4, self.down5(self.shrink4(p4), p5)


def _anchors(size):
    """The centres of all cells, [2, N], in units of their strides, and those strides, [N]."""
    axes = [torch.arange(size // stride) + 0.5 for stride in STRIDES]
    grids = [torch.cartesian_prod(axis, axis).flip(1) for axis in axes]
    strides = torch.tensor(STRIDES).repeat_interleave(torch.tensor([len(grid) for grid in grids]))
    return torch.cat(grids).T.contiguous(), strides.float()


class Detector(nn.Module):
    def __init__(self, size):
        super().__init__()
        options = {"pretrained": True, "features_only": True, "out_indices": (2, 3, 4)}
        self.backbone = timm.create_model("resnet18.a1_in1k", **options)
        self.backbone.requires_grad_(False).eval()
        self.neck = Neck()
        self.sides = nn.ModuleList(_branch(width, 64, 4 * BINS, 1) for width in [64, 128, 256])
        self.classes = nn.ModuleList(_branch(width, 80, CLASSES, -7) for width in [64, 128, 256])
        self.bins = torch.arange(float(BINS)).view(1, BINS, 1, 1)
        self.anchors, self.strides = _anchors(size)

    def logits(self, images):
        """Of the sides, [batch, BINS, 4, N], and of the classes, [batch, CLASSES, N]."""
        levels = zip(self.neck(*self.backbone(images)), self.sides, self.classes, strict=True)
        maps = [torch.cat([sides(x), classes(x)], 1).flatten(2) for x, sides, classes in levels]
        sides, classes = torch.cat(maps, 2).split([4 * BINS, CLASSES], 1)
        return sides.view(images.shape[0], 4, BINS, -1).transpose(1, 2), classes

    def forward(self, images):
        """[batch, 4 + CLASSES, N]: each box's centre and size in pixels, then its scores."""
        sides, classes = self.logits(images)
        before, after = F.conv2d(sides.softmax(1), self.bins).flatten(1, 2).split(2, 1)
        low, high = self.anchors - before, self.anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, classes.sigmoid()], 1)


def _scene(images, size):
    """One photograph pasted on another: the image, the box's corners, and which was pasted."""
    pasted, behind = random.sample(range(len(images)), 2)
    width, height = (random.randint(40, 110) for _ in range(2))
    left, top = random.randint(0, size - width), random.randint(0, size - height)
    image = F.interpolate(images[behind], (size, size), mode="area")
    patch = F.interpolate(images[pasted], (height, width), mode="area")
    image[..., top : top + height, left : left + width] = patch
    corners = torch.tensor([[left, top, left + width, top + height]])
    return image, corners, torch.tensor([pasted % len(PHOTOGRAPHS)])


def _loss(model, images, corners, labels):
    """Every anchor inside the box must find it."""
    sides, classes = model.logits(images)
    anchors, strides = _anchors(images.shape[-1])
    low, high = (corners[..., None] / strides).split(2, 1)
    distances = torch.cat([anchors - low, high - anchors], 1)
    inside = distances.amin(1) > 0
    shares = (1 - (distances[:, None] - model.bins).abs()).clamp(min=0)
    box_loss = F.cross_entropy(sides, shares, reduction="none").mean(1)[inside].sum()
    scores = (F.one_hot(labels, CLASSES)[..., None] * inside[:, None]).float()
    class_loss = F.binary_cross_entropy_with_logits(classes, scores, reduction="sum")
    return (box_loss + class_loss) / inside.sum()


def _run(model, sample):
    return (model(sample["images"]),)


def yolo(size=320):
    """These are not YOLOv8's weights. So that activations have realistic ranges, the neck and the
    head are trained here, briefly, to find one photograph pasted on another."""
    torch.manual_seed(0)
    random.seed(0)
    model = Detector(size)
    images = list(crops(320, 320))

    def loss():
        scenes = [_scene(images, 160) for _ in range(4)]
        return _loss(model, *map(torch.cat, zip(*scenes, strict=True)))

    train(model, loss, steps=200, learning_rate=3e-3)
    samples = [{"images": _scene(images, size)[0]} for _ in range(FEW_SAMPLES)]
    return Recipe(model, _run, samples, {"images": {}}, {"output0": {}})
