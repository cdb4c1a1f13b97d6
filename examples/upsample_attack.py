"""A small encoder and decoder, to be put under a sign-gradient attack.

On CUDA, the backward pass of bilinear upsampling adds atomically. Taking the gradient's sign can turn such a
last-bit difference into a whole step. `nearest` is the same net without that kernel, and `fixed` has
the drop-in. All three repeat on a CPU.
"""

import torch
from torch import nn

from detaudit import fixes


class Hourglass(nn.Module):
    def __init__(self, mode="bilinear", width=16, classes=3, upsample=nn.Upsample):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.SiLU(),
        )
        self.decoder = nn.Sequential(
            upsample(scale_factor=2, mode=mode),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
            upsample(scale_factor=2, mode=mode),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, image):
        return self.decoder(self.encoder(image))


def nearest():
    return Hourglass("nearest")


def fixed():
    return Hourglass(upsample=fixes.Upsample)


def get_inputs():
    return [torch.rand(1, 3, 96, 96)]
