"""Accuracy and speed of backbones on a folder of images: python benchmarks/backbones.py FOLDER [BACKBONE ...]"""

import sys
import time

import numpy as np
import torch

from hnp_pyro import Pool, embed
from hnp_pyro.conditioning import Conditioned
from hnp_pyro.contract import Settings
from hnp_pyro.evaluation import draw_episodes, score
from hnp_pyro.images.backbones import SHORT_NAMES, full_name, load_backbone
from hnp_pyro.variants import untrained_prior


def untrained(x: np.ndarray, y: np.ndarray, task: np.ndarray) -> Conditioned:
    return Conditioned(untrained_prior(Pool(x, label=y, task=task)), x, y, task)


if __name__ == "__main__":
    folder, *backbones = sys.argv[1:]
    for backbone in backbones or SHORT_NAMES:
        load_backbone(full_name(backbone), torch.device("cpu"))
        start = time.process_time()
        pool = embed(folder, backbone=backbone, device="cpu", progress=False)
        speed = len(pool) / (time.process_time() - start)
        print(f"{backbone}: {pool.x.shape[1]} features, {speed:.1f} images a CPU second")
        for ways in 5, len(np.unique(pool.y)):
            episodes = draw_episodes(pool, Settings(ways=ways, shots=1), 100)
            print("  {}-way 1-shot: {:.1f} ± {:.1f}%".format(ways, *score(untrained, episodes).overall["accuracy %"]))
