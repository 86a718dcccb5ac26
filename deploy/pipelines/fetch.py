"""Puts a ready-made pipeline's model and label files in its folder. See docs/models.md."""

import argparse
import hashlib
import http.client
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

HERE = Path(__file__).parent
LAYOUT = "picodet_lcnet_x1_0_fgd_layout_cdla_infer"
# The keys of `read`'s step `samples` for PaddleOCR's mobile v2.0 direction classifier, and for
# PP-LCNet, which is the one that they publish as ONNX.
DIRECTION_INPUTS = 'size = [48, 192]\nfit = "center_crop"', 'size = [80, 160]\nfit = "stretch"'

# A recipe writes its pipeline's files to the empty folder that it is given.
Recipe = Callable[[Path], None]
_Recipe = TypeVar("_Recipe", bound=Recipe)
RECIPES: dict[str, Recipe] = {}


class FetchError(Exception):
    pass


def recipe(function: _Recipe) -> _Recipe:
    RECIPES[function.__name__] = function
    return function


@recipe
def cascade(folder: Path, detector: Path | None = None) -> None:
    if detector:
        from_file("detect", detector, folder)
    else:
        detect(folder)
    (folder / "model.onnx").rename(folder / "detector.onnx")
    classify(folder)


@recipe
def classify(folder: Path) -> None:
    need("onnx", "safetensors")
    from resnet import resnet18

    weights = from_hub(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "model.safetensors",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    )
    (folder / "model.onnx").write_bytes(resnet18(weights))
    config = from_hub(
        "microsoft/resnet-50",
        "34c2154c194f829b11125337b98c8f5f9965ff19",
        "config.json",
        "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e",
    )
    synonyms = json.loads(config)["id2label"]
    write_labels(folder, [synonyms[str(n)].split(",")[0] for n in range(len(synonyms))])


@recipe
def detect(folder: Path) -> None:
    model = download(
        "https://raw.githubusercontent.com/dog-qiuqiu/FastestDet/50473cd"
        "/example/onnx-runtime/FastestDet.onnx",
        "31cb14c017fce347cb4c846ec62fdf00d76bb3beecdf4be21e7116ac67feb880",
    )
    (folder / "model.onnx").write_bytes(model)


@recipe
def embed(folder: Path) -> None:
    source = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
    for path, sha256 in [
        ("onnx/model.onnx", "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"),
        ("tokenizer.json", "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"),
    ]:
        (folder / Path(path).name).write_bytes(from_hub(*source, path, sha256))


@recipe
def faces(folder: Path) -> None:
    model = download(
        "https://raw.githubusercontent.com/ShiqiYu/libfacedetection.train/0047ac24a"
        "/onnx/yunet_n_640_640.onnx",
        "25a606a145a5b6d7271ae138fbd00eba91dad8b83222ae3f2c7ecd0f4a7b0e31",
    )
    (folder / "model.onnx").write_bytes(model)


@recipe
def layout(folder: Path) -> None:
    raise FetchError(
        "this command does not download its makers' Paddle model. Do that, and pass it as "
        "--model; the server then needs the extra [openvino]:\n"
        "  curl -L https://paddleocr.bj.bcebos.com/ppstructure/models/layout/"
        f"{LAYOUT}.tar | tar -x\n"
        f"  python deploy/pipelines/fetch.py layout --into DIR --model {LAYOUT}/model.pdmodel"
    )


@recipe
def ocr(folder: Path) -> None:
    need("yaml", install="pyyaml")
    import yaml

    source = "PaddlePaddle/PP-OCRv6_small_rec_onnx", "b8f84f0b80c529de40b4fbb3544b84fa7233a513"
    model, config = (
        from_hub(*source, path, sha256)
        for path, sha256 in [
            ("inference.onnx", "5435fd747c9e0efe15a96d0b378d5bd157e9492ed8fd80edf08f30d02fa24634"),
            ("inference.yml", "ab078671bb49f06228eadccd34f1bb501e157f7a047095ffb943ba81512c77d1"),
        ]
    )
    (folder / "model.onnx").write_bytes(model)
    # This loader keeps every scalar a string, where others would turn "0" or "~" into values.
    write_characters(folder, yaml.load(config, yaml.BaseLoader)["PostProcess"]["character_dict"])


@recipe
def read(folder: Path) -> None:
    ocr(folder)
    (folder / "model.onnx").rename(folder / "recogniser.onnx")
    for name, repository, commit, sha256 in [
        (
            "detector.onnx",
            "PaddlePaddle/PP-OCRv6_small_det_onnx",
            "28fe5895c24fd108c19eb3e8479f4ab385fbfc62",
            "d73e0058b7a8086bbd57f3d10b8bcd4ff95363f67e06e2762b5e814fe9c9410e",
        ),
        (
            "textline_ori.onnx",
            "PaddlePaddle/PP-LCNet_x0_25_textline_ori_onnx",
            "aea1f18d97338aaf84b463f90192f2820524a00a",
            "94a6a0a0425f2b5f08b5df72086f2d72abe40f1d22f6d12d2cd83674f11f2ff3",
        ),
    ]:
        (folder / name).write_bytes(from_hub(repository, commit, "inference.onnx", sha256))


@recipe
def rerank(folder: Path) -> None:
    need("onnx", "safetensors")
    from bert import cross_encoder

    source = "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"
    weights, config, tokenizer = (
        from_hub(*source, path, sha256)
        for path, sha256 in [
            (
                "model.safetensors",
                "821d1aa69520101d6e0737f78a042ae25b19e5cb9160701909d10434f4aeb0ae",
            ),
            ("config.json", "380e02c93f431831be65d99a4e7e5f67c133985bf2e77d9d4eba46847190bacc"),
            ("tokenizer.json", "d241a60d5e8f04cc1b2b3e9ef7a4921b27bf526d9f6050ab90f9267a1f9e5c66"),
        ]
    )
    (folder / "model.onnx").write_bytes(cross_encoder(weights, config))
    (folder / "tokenizer.json").write_bytes(tokenizer)


def from_folder(models: Path, folder: Path) -> None:
    """Takes the three models of `read`, by the words that PaddleOCR has in their names."""

    def find(word: str) -> Path:
        if len(found := sorted(models.glob(f"*{word}*.onnx"))) != 1:
            raise FetchError(f"{models} must be a folder with one *{word}*.onnx, not {len(found)}")
        return found[0]

    from_file("ocr", find("rec"), folder)
    (folder / "model.onnx").rename(folder / "recogniser.onnx")
    shutil.copyfile(find("det"), folder / "detector.onnx")
    shutil.copyfile(find("cls"), folder / "direction.onnx")


def from_file(name: str, model: Path, folder: Path) -> None:
    if name == "cascade":
        return cascade(folder, model)
    if name == "read":
        return from_folder(model, folder)
    if name not in ("detect", "faces", "layout", "ocr"):
        raise FetchError("--model is only for cascade, detect, faces, layout, ocr and read")
    if model.suffix == ".pdmodel":
        if name != "layout":
            raise FetchError("only layout takes a .pdmodel; for another, see `lodserve init`")
        for suffix in (".pdmodel", ".pdiparams"):
            shutil.copyfile(model.with_suffix(suffix), folder / f"model{suffix}")
        return None
    shutil.copyfile(model, folder / "model.onnx")
    if name == "ocr":
        need("onnxruntime")
        import onnxruntime

        metadata = onnxruntime.InferenceSession(model).get_modelmeta().custom_metadata_map
        if "character" not in metadata:
            raise FetchError(f"{model} has no metadata entry `character` that lists its characters")
        write_characters(folder, metadata["character"].removesuffix("\n").split("\n"))


def need(*packages: str, install: str = "") -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise FetchError(f"preparing this model needs: pip install {install or ' '.join(missing)}")


def download(url: str, sha256: str) -> bytes:
    print(f"Downloading {url}", file=sys.stderr)
    timeout = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", 60))
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response:
            return verified(response.read(), sha256, url)
    except (OSError, http.client.HTTPException) as error:
        raise FetchError(f"cannot download {url}: {error}") from error


def from_hub(repository: str, commit: str, path: str, sha256: str) -> bytes:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return download(f"{hub}/{repository}/resolve/{commit}/{path}", sha256)


def verified(content: bytes, sha256: str, source: str) -> bytes:
    if (found := hashlib.sha256(content).hexdigest()) != sha256:
        raise FetchError(f"{source} has the SHA-256 {found}, but should have {sha256}")
    return content


def write_labels(folder: Path, labels: list[str]) -> None:
    (folder / "labels.json").write_text(json.dumps(labels, ensure_ascii=False, indent=0), "utf-8")


def write_characters(folder: Path, characters: list[str]) -> None:
    """A recogniser's own list leaves out the first class, CTC's blank, and the last, a space."""
    write_labels(folder, ["", *characters, " "])


def name_the_model(staged: Path, folder: Path) -> None:
    """A new pipeline.toml gets the model's name. One that is kept is left to its owner."""
    for model in staged.glob("model.*"):
        if model.suffix != ".pdiparams":
            adapt(staged, folder, 'model = "model.onnx"', f'model = "{model.name}"')
    if (staged / "textline_ori.onnx").exists():
        adapt(staged, folder, 'model = "direction.onnx"', 'model = "textline_ori.onnx"')
        adapt(staged, folder, *DIRECTION_INPUTS)


def adapt(staged: Path, folder: Path, old: str, new: str) -> None:
    if (file := staged / "pipeline.toml").exists():
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
    elif new not in (file := folder / "pipeline.toml").read_text("utf-8"):
        print(f"To use it, set {new} in {file}", file=sys.stderr)


def fetch(name: str, into: Path, model: Path | None = None) -> Path:
    folder = into / name
    into.mkdir(parents=True, exist_ok=True)
    # A running server ignores names that start with a dot, so it never sees half a file.
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=into) as temporary:
        staged = Path(temporary, name)
        staged.mkdir()
        if model:
            from_file(name, model, staged)
        else:
            RECIPES[name](staged)
        for file in (HERE / name).iterdir():
            # A pipeline.toml that is already there may have been edited.
            if file.is_file() and not any((f / file.name).exists() for f in (staged, folder)):
                shutil.copyfile(file, staged / file.name)
        name_the_model(staged, folder)
        if folder.exists():
            for file in list(staged.iterdir()):
                file.replace(folder / file.name)
        else:
            staged.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(RECIPES), help="the pipeline")
    parser.add_argument(
        "--into",
        type=Path,
        default=HERE,
        metavar="DIR",
        help="the server's --pipelines, to make the whole pipeline there as DIR/NAME",
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="an ONNX file, for layout a .pdmodel, or for read a folder, "
        "to use in place of a download",
    )
    arguments = parser.parse_args()
    try:
        print(f"Ready: {fetch(arguments.name, arguments.into, arguments.model)}")
    except (FetchError, OSError) as error:
        sys.exit(f"Error: {arguments.name}: {error}")


if __name__ == "__main__":
    main()
