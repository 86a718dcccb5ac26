from pathlib import Path

import click

from lodserve import Result
from lodserve_proto.detections import has_text_lines
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli import detections, tensor_files
from lodserve_server.cli.call_arguments import (
    attr_option,
    given_files,
    lod_option,
    read_attrs,
    read_inputs,
)
from lodserve_server.cli.connection import (
    access_options,
    address_option,
    connected,
    json_option,
    timeout_option,
)
from lodserve_server.cli.tensor_text import heading, value_lines
from lodserve_server.cli.terminal import duration, print_json, print_lines, print_table
from lodserve_server.pipelines.image_formats import images_in


@click.command()
@click.argument("target")
@click.argument("words", nargs=-1, metavar="[SLOT=VALUE]...")
@lod_option
@attr_option
@click.option("--only", multiple=True, metavar="SLOT", help="An output to return, instead of all.")
@click.option(
    "-o",
    "--output",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the result as .npz, .json or .npy.",
)
@click.option(
    "--draw",
    "picture",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the image with its detections, as .png, .jpg, .webp or .avif.",
)
@click.option("--session", metavar="NAME", help="Whose state a tracking pipeline uses.")
@click.option("--request-id", metavar="ID", help="The call's name in the server's log and traces.")
@click.option("--timings", is_flag=True, help="Print the time of each stage and step too.")
@address_option
@access_options
@timeout_option
@json_option
def call(
    target: str,
    words: tuple[str, ...],
    lods: tuple[str, ...],
    attrs: tuple[str, ...],
    only: tuple[str, ...],
    path: Path | None,
    picture: Path | None,
    session: str | None,
    request_id: str | None,
    timings: bool,
    address: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Run an operator or a pipeline on a server.

    VALUE is JSON, or a .npy, .npz or .json file; FILE:KEY picks one tensor of several. A file
    without SLOT= fills the slots that its keys name. An image or bytes input takes any file, and
    a string input plain text; repeat either for a batch.

    \b
    lodserve call sequence_softmax 'X=[1,2,3,1,1]' --lod 'X=[[0,3,5]]'
    lodserve call crop X=image.npy --attr offsets=0,8,8 --attr shape=3,64,64 -o out.npz
    lodserve call detect Image=cat.jpg --draw out.png
    """
    with connected(address, timeout) as client:
        if path and path.suffix.lower() not in tensor_files.SUFFIXES:
            raise InvalidArgumentError(f"{path}: the name must end in .npz, .json or .npy")
        declaration = client.describe(target)
        try:
            inputs, values = read_inputs(declaration, words, lods), read_attrs(declaration, attrs)
        except InvalidArgumentError as error:
            raise error.within(target) from None
        slot = detections.image_slot(declaration)
        form = detections.frame_format(declaration, values)
        images = list(images_in(inputs.get(slot, []), form.pixel_format))
        files = given_files(words, slot)
        if picture and not images:
            raise InvalidArgumentError(f"--draw needs an image, but this call to {target} has none")
        pictures = detections.picture_paths(picture, len(images), files) if picture else []
        result = client.run(
            target, inputs, values, outputs=only, session=session, request_id=request_id
        )
        if path:
            tensor_files.save(path, result)
        found = None
        try:
            if images and (picture or result.keys() & {"Labels", "Text", "TrackIds"}):
                found = detections.for_images(result, len(images))
        except InvalidArgumentError as error:
            if picture:
                raise error.within("--draw") from None
        is_text = has_text_lines(result)
        if picture and found:
            for drawing in zip(pictures, images, found, strict=True):
                detections.save_picture(*drawing, form, is_text=is_text)
    if as_json:
        spent = {"timings": result.timings._asdict(), "step_timings": result.step_timings}
        print_json(tensor_files.json_document(result) | spent, indent=None)
        return
    if found is not None:
        titles = files if len(files) == len(found) else [f"{slot}[{n}]" for n in range(len(found))]
        for title, rows in zip(titles, found, strict=True):
            detections.print_detections(str(title), rows, is_text=is_text)
    if path:
        print_lines([*(heading(*output) for output in result.items()), f"Saved to {path}"])
    elif found is not None:
        print_lines(detections.lines_beyond_table(result))
    else:
        for name, tensor in result.items():
            print_lines([heading(name, tensor), *value_lines(tensor)])
    print_lines(f"Drew {each}" for each in pictures)
    if timings:
        _print_timings(result)


def _print_timings(result: Result) -> None:
    rows = []
    for stage, seconds in result.timings._asdict().items():
        rows.append((stage, "", duration(seconds)))
        if stage == "compute":
            rows += [("", step, duration(spent)) for step, spent in result.step_timings.items()]
    print_table(("stage", "step", "time"), rows)
