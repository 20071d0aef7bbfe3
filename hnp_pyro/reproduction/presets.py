"""Office-Home and DomainNet as the paper uses them: its domains, its split of the classes and its backbones."""

import copy
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hnp_pyro.data.pool import ONLY_TASK, Pool, read_pool
from hnp_pyro.errors import InputError

_OFFICE_HOME_TEST = """
    Bed Bike Bucket Calendar Chair Curtains Eraser Kettle Knives Lamp_Shade Marker Mouse Notebook Pan Pen Push_Pin
    Radio Scissors Screwdriver Soda Spoon Table Telephone Toys Trash_Can
"""
_DOMAINNET_TEST = """
    angel asparagus banana bandage basket beard belt bird book bowtie bread bucket bulldozer cactus calculator
    camera canoe compass cooler diamond dumbbell finger firetruck fish flashlight flower flying_saucer giraffe
    goatee hamburger hockey_stick horse hospital house kangaroo key keyboard knee knife lion microwave monkey mouth
    mug parachute passport pillow police_car potato rake rhinoceros scorpion sea_turtle snorkel snowman spoon star
    stereo t-shirt toaster toothbrush train trombone umbrella vase watermelon wheel windmill zebra
"""


@dataclass(frozen=True)
class Preset:
    title: str
    backbone: str
    domains: list[str]
    classes: int
    test_classes: list[str]  # all the others are for training

    def tasks_and_split(self, task: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's domain as the paper spells it, and its split. Anything but the whole data set is refused."""
        (tasks, by_task), (classes, by_class) = (np.unique(names, return_inverse=True) for names in (task, label))
        domains, test = ({_plain(name): name for name in names} for names in (self.domains, self.test_classes))
        if sorted(map(_plain, tasks)) != sorted(domains):
            raise InputError(
                f"{self.title} has the domains {', '.join(self.domains)}, but this data has "
                f"{', '.join(tasks[:10])}: name the folder that holds them all, or leave the preset out."
            )
        missing = [test[name] for name in test.keys() - set(map(_plain, classes))]
        if missing or len(classes) != self.classes:
            raise InputError(
                f"{self.title} has {self.classes} classes, but this data has {len(classes)}"
                f"{f' and lacks {min(missing)}' if missing else ''}: unpack all of it, or leave the preset out."
            )
        split = np.array(["test" if _plain(name) in test else "train" for name in classes])
        return np.array([domains[_plain(name)] for name in tasks])[by_task], split[by_class]


PRESETS = {
    "office-home": Preset(
        "Office-Home", "vgg16.tv_in1k", ["Art", "Clipart", "Product", "Real World"], 65, _OFFICE_HOME_TEST.split()
    ),
    "domainnet": Preset(
        "DomainNet",
        "resnet18.tv_in1k",
        ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"],
        345,
        _DOMAINNET_TEST.split(),
    ),
}


def _plain(name: str) -> str:
    """Copies of these data sets differ in their capitals, spaces and underscores."""
    return "".join(filter(str.isalnum, name)).casefold()


def load_pool(data: Pool | Path, preset: Preset | None, cache: Path, device: str | None, progress: bool) -> Pool:
    """From a pool, its file or a folder of images, split as the preset says if there is one."""
    if isinstance(data, Path):
        data = _embedded(data, preset, cache, device, progress) if data.is_dir() else read_pool(data)
    if preset is None:
        return data
    if (backbone := data.source.get("backbone")) != preset.backbone:
        raise InputError(
            f"The paper embeds {preset.title} with {preset.backbone}, but these features are from "
            f"{backbone or 'an unnamed backbone'}: name the folder of images instead, or leave the preset out."
        )
    pool = copy.copy(data)
    pool.task, pool.split = preset.tasks_and_split(data.task, data.y)
    return pool


def _embedded(folder: Path, preset: Preset | None, cache: Path, device: str | None, progress: bool) -> Pool:
    from hnp_pyro.images import embed  # timm is slow to import, and most runs have no images
    from hnp_pyro.images.tree import list_labelled

    listing, backbone = list_labelled(folder, ONLY_TASK), preset.backbone if preset else None
    if preset:
        preset.tasks_and_split(listing.task, np.asarray(listing.label))  # refuse before hours of embedding
    digest = hashlib.sha256(repr(backbone).encode())
    for path in listing.path:
        if (file := folder / path).exists():
            status = file.stat()
            digest.update(repr((path, status.st_size, status.st_mtime_ns)).encode())
    kept = cache / f"features-{digest.hexdigest()[:16]}.npz"
    if kept.exists():
        return read_pool(kept)
    return embed(folder, backbone=backbone, out=kept, device=device, progress=progress)
