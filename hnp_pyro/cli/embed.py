"""Turn a folder of images into a pool of features."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="images as task/class/file, or as class/file for one task")
    parser.add_argument("--out", type=Path, required=True, metavar="POOL.npz", help="run again to resume")
    parser.add_argument("--backbone", metavar="NAME", help="dinov2-small (the default), resnet18, vgg16 or a timm name")
    parser.add_argument("--overwrite", action="store_true", help="replace POOL.npz")


def run(args: argparse.Namespace) -> None:
    from hnp_pyro.images import embed

    pool = embed(args.folder, backbone=args.backbone, out=args.out, overwrite=args.overwrite, device=args.device)
    print(
        f"Saved {args.out}: {len(pool):,} images of {len(set(pool.y))} classes in {len(set(pool.task))} tasks, "
        f"as {pool.x.shape[1]:,} features from {pool.source['backbone']}."
    )
