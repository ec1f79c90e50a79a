"""Trains a ResNet-18 on a folder that has one folder of images for each class.

python examples/train_images.py flowers weights.pt
"""

import argparse

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader, random_split
from torchvision.transforms import v2

import mezzo

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("images")
parser.add_argument("output", help="the file for the weights, which plain PyTorch can load")
parser.add_argument("--dtype", default="bf16")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--size", type=int, default=128, help="to which the images are cut")
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
steps = [v2.ToImage(), v2.Resize(args.size), v2.CenterCrop(args.size)]
images = torchvision.datasets.ImageFolder(
    args.images, v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
)
training, held_out = random_split(images, [0.8, 0.2])
if len(training) < args.batch:
    parser.error(f"there are only {len(training)} images to train on; lower --batch")
batches = DataLoader(training, args.batch, shuffle=True, drop_last=True)

model = torchvision.models.resnet18(num_classes=len(images.classes)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = mezzo.initialize(model, optimizer, dtype=args.dtype, max_grad_norm=1.0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(batches))

for epoch in range(args.epochs):
    model.train()
    for x, labels in batches:
        loss = F.cross_entropy(model(x.to(device)), labels.to(device))
        with mezzo.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    model.eval()
    with torch.no_grad():
        right = sum(
            (model(x.to(device)).argmax(1).cpu() == labels).sum().item()
            for x, labels in DataLoader(held_out, args.batch)
        )
    print(f"epoch {epoch + 1}: {right / len(held_out):.0%} of the held-out images are right")

torch.save(mezzo.fp32_state_dict(model), args.output)
