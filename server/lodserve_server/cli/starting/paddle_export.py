"""Reads the file in which Paddle's toolkits say how an export's images are prepared."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.images import Preparation
from lodserve_server.pipelines.text_files import read_text
from lodserve_server.runtimes.extras import import_extra

# A PaddleDetection model takes these beside its images, to scale its boxes.
SIZE_INPUTS = ("im_shape", "scale_factor")
_FILES = ("infer_cfg.yml", "inference.yml")


def find_config(model: Path) -> Path | None:
    return next((file for name in _FILES if (file := model.with_name(name)).is_file()), None)


def read_config(path: Path) -> tuple[Preparation, bool]:
    """Also returns whether the file lists a detector's labels."""
    yaml = import_extra("yaml", "models")
    try:
        document = yaml.safe_load(read_text(path))
        # PaddleDetection lists {type: Name, ...}. PaddleClas and PaddleOCR list {Name: {...}}.
        transforms = {each["type"]: each for each in document.get("Preprocess", [])}
        for each in document.get("PreProcess", {}).get("transform_ops", []):
            transforms |= {name: values or {} for name, values in each.items()}
        if not transforms:
            raise InvalidArgumentError("it lists no preprocessing")
        preparation = _normalised(_sized(Preparation(path.name), transforms), transforms)
        return preparation, bool(document.get("label_list"))
    except (yaml.YAMLError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InvalidArgumentError("it is not in a form that Paddle's toolkits write") from None


def _sized(preparation: Preparation, transforms: dict[str, Any]) -> Preparation:
    if resize := transforms.get("Resize"):
        fit = "letterbox_top_left" if resize.get("keep_ratio") else "stretch"
        return replace(preparation, size=_sides(resize["target_size"]), fit=fit)
    if line := transforms.get("RecResizeImg"):
        size = _sides(line["image_shape"][1:])
        return replace(preparation, size=size, mean=(0.5,) * 3, std=(0.5,) * 3)
    # PaddleClas gives the width first.
    resize = transforms.get("ResizeImage", {})
    if crop := transforms.get("CropImage"):
        size, short_side = _sides(crop["size"])[::-1], int(resize.get("resize_short", 0))
        return replace(preparation, size=size, fit="center_crop", short_side=short_side)
    return replace(preparation, size=_sides(resize["size"])[::-1] if "size" in resize else None)


def _normalised(preparation: Preparation, transforms: dict[str, Any]) -> Preparation:
    is_bgr = transforms.get("DecodeImage", {}).get("img_mode") == "BGR"
    preparation = replace(preparation, swap_rb=is_bgr)
    if (values := transforms.get("NormalizeImage")) is None:
        return preparation if preparation.mean else replace(preparation, scale=1.0)
    if scale := values.get("scale"):
        top, _, bottom = str(scale).partition("/")  # It may be written as "1./255.".
        preparation = replace(preparation, scale=float(Fraction(top) / Fraction(bottom or 1)))
    if not values.get("is_scale", True):
        preparation = replace(preparation, scale=1.0)
    if values.get("norm_type") == "none":
        return preparation
    mean, std = (tuple(map(float, values[name])) for name in ("mean", "std"))
    return replace(preparation, mean=mean, std=std)


def _sides(size: Any) -> tuple[int, int]:
    first, second = size if isinstance(size, list) else (size, size)
    return int(first), int(second)
