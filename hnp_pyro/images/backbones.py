"""Pretrained networks from timm that turn a picture into a row of features."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, functional

from hnp_pyro.errors import InputError
from hnp_pyro.images.decoding import read_image

SHORT_NAMES = {
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "resnet18": "resnet18.tv_in1k",  # the paper's weights; timm would pick newer ones
    "vgg16": "vgg16.tv_in1k",
}
DEFAULT_BACKBONE = "dinov2-small"
DINOV2_SIZE = 224  # its own 518 is five times the pixels


def full_name(name: str | None) -> str:
    """The one spelling that pools and models record, with the tag of the weights."""
    name = (name or DEFAULT_BACKBONE).removeprefix("hf-hub:timm/").removeprefix("timm/")
    if name.startswith("local-dir:"):
        return f"local-dir:{Path(name.removeprefix('local-dir:')).resolve()}"
    if name.startswith("hf-hub:"):
        return name
    name = SHORT_NAMES.get(name.lower(), name)
    try:
        weights = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known network with an unknown tag
        weights = None
    if weights is None or not weights.has_weights:
        raise InputError(f"timm has no pretrained {name!r}: choose {', '.join(SHORT_NAMES)} or another of its names.")
    return name if "." in name or not weights.tag else f"{name}.{weights.tag}"


class Backbone:
    """The network without its last layer: pooled features, or for VGG the second fully connected layer."""

    def __init__(self, name: str, device: torch.device) -> None:
        options = {"img_size": DINOV2_SIZE} if "_dinov2" in name else {}
        try:
            network = timm.create_model(name, pretrained=True, num_classes=0, **options)  # type: ignore[arg-type]
        except Exception as error:  # the hub client, its HTTP library and timm share no base class
            raise InputError(
                f"The backbone {name} could not be loaded ({str(error).strip().splitlines()[0]}): check the name and "
                "the connection to huggingface.co, or pass local-dir:FOLDER."
            ) from error
        self.config, self.device = timm.data.resolve_model_data_config(network), device
        self.size = options.get("img_size", self.config["input_size"][-1])
        self.network = network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def read(self, path: Path) -> Tensor:
        """[3, size, size] bytes. The picture is squeezed to a square, so the crop takes only a margin."""
        side = round(self.size / self.config["crop_pct"])
        square = functional.resize(
            read_image(path, 2 * side), [side, side], InterpolationMode(self.config["interpolation"])
        )
        return functional.pil_to_tensor(functional.center_crop(square, [self.size, self.size]))

    @torch.inference_mode()
    def __call__(self, pictures: list[Tensor]) -> np.ndarray:
        batch = torch.stack(pictures).to(self.device, memory_format=torch.channels_last)
        scaled = functional.normalize(batch / 255, self.config["mean"], self.config["std"], inplace=True)
        return self.network(scaled).half().cpu().numpy()


@lru_cache(maxsize=1)
def load_backbone(name: str, device: torch.device) -> Backbone:
    """Kept, since a prediction embeds its context and then its queries."""
    return Backbone(name, device)
