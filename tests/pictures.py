"""Small image trees and a tiny backbone, so that tests download nothing."""

import numpy as np
import timm
import torch
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def tiny_backbone(folder, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = timm.create_model("test_vit", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return f"local-dir:{folder}"


def write_tree(root, tasks=("north", "south"), each=4):
    rng = np.random.default_rng(0)
    for task in tasks:
        for name, colour in COLOURS.items():
            (root / task / name).mkdir(parents=True)
            for number in range(each):
                pixels = (colour + rng.integers(-40, 40, (6, 8, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(root / task / name / f"{number}.png")
    return root
