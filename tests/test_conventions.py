"""What a port to another library gets wrong in a model of pictures: padding, resizing, and the order of parts."""

import re

import pytest
import torch

import parity as package
from helpers import said

SOURCE = """
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(8, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8)
        self.conv, self.groups = nn.Conv2d(16, 8, 3, padding="same"), nn.GroupNorm(2, 8)
        self.pool, self.modulation = nn.AvgPool2d(3, 1, 1), nn.Linear(8 * 6 * 6, 16)

    def forward(self, x):
        small = self.pool(self.norm(self.down(x)))
        shift, scale = self.modulation(small.flatten(1))[..., None, None].chunk(2, 1)
        large = functional.interpolate(small, scale_factor=2, mode="bilinear")
        return self.groups(self.conv(torch.cat([x, large], 1))) * (1 + scale) + shift


def make():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())
"""
PICTURE = torch.randn(2, 8, 12, 12, generator=torch.Generator().manual_seed(1))
SLIPS = {
    "SAME": ("self.down(x)", "self.down(functional.pad(x, (1, 1, 1, 1)))[..., 1:, 1:]", "`down` pads by 0 before"),
    "edge": ('padding="same"', 'padding=1, padding_mode="replicate"', "`conv` pads by repeating the edge"),
    "mean": ("(3, 1, 1)", "(3, 1, 1, count_include_pad=False)", "`pool` leaves the padding out"),
    "corners": ('"bilinear"', '"bilinear", align_corners=True', "resizes with mode `bilinear` and `align_corners`"),
    "groups": ("GroupNorm(2,", "GroupNorm(4,", "`groups` uses 4 groups"),
    "training": ("BatchNorm2d(8)", "BatchNorm2d(8, track_running_stats=False)", "`norm` uses the batch's own"),
    "split": ("shift, scale =", "scale, shift =", "swaps parts 0 and 1 of the split"),
    "join": ("[x, large]", "[large, x]", "swaps the two parts of the join"),
    "channels": ("small.flatten", "small.movedim(1, -1).flatten", "flattens with the channels last"),
    "kernel": (
        "self.conv(torch.cat([x, large], 1))",
        "self.conv(torch.cat([x, large], 1).flip(2, 3)).flip(2, 3)",
        "flipped",
    ),
}


@pytest.mark.parametrize(("right", "wrong", "expected"), SLIPS.values(), ids=SLIPS)
def test_another_librarys_convention_is_named(parity, tmp_path, right, wrong, expected):
    (tmp_path / "net.py").write_text(SOURCE)
    exec(SOURCE.replace(right, wrong), names := {"__name__": "port"})
    port, recorder = names["make"]().eval(), package.Recorder()
    with torch.no_grad(), recorder.attach(port):
        port(PICTURE)
    result = parity("run", "--reference", "net.py:make", "--trace", recorder.save(tmp_path / "t.safetensors"))
    assert re.search(expected, said(result, "0"))
