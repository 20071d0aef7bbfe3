"""Turn a folder of images into a pool of features."""

import argparse
import os
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="images as task/class/file, or as class/file for one task")
    parser.add_argument("--out", type=Path, required=True, metavar="POOL.npz", help="run again to resume")
    parser.add_argument("--backbone", metavar="NAME", help="dinov2-small (the default), resnet18, vgg16 or a timm name")
    parser.add_argument("--overwrite", action="store_true", help="replace POOL.npz")


def run(args: argparse.Namespace) -> None:
    from hnp_pyro.images import embed

    pool = embed(args.folder, backbone=args.backbone, out=args.out, overwrite=args.overwrite, device=args.device)
    if os.environ.get("RANK", "0") == "0":
        size = (
            f"{len(pool):,} images, {len(set(pool.y.tolist())):,} class(es), {len(set(pool.task.tolist())):,} task(s)"
        )
        print(f"Saved {args.out}: {size}, {pool.x.shape[1]:,} features from {pool.source['backbone']}.")
