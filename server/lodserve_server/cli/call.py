from pathlib import Path

import click

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli import tensor_files
from lodserve_server.cli.call_arguments import attr_option, lod_option, read_attrs, read_inputs
from lodserve_server.cli.connection import address_option, connected, json_option, timeout_option
from lodserve_server.cli.tensor_text import heading, value_lines
from lodserve_server.cli.terminal import print_json, print_lines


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
@address_option
@timeout_option
@json_option
def call(
    target: str,
    words: tuple[str, ...],
    lods: tuple[str, ...],
    attrs: tuple[str, ...],
    only: tuple[str, ...],
    path: Path | None,
    address: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Run an operator or a pipeline on a server.

    VALUE is JSON, or a .npy, .npz or .json file; FILE:KEY picks one tensor of several. A file
    without SLOT= fills the slots that its keys name.

    \b
    lodserve call sequence_softmax 'X=[1,2,3,1,1]' --lod 'X=[[0,3,5]]'
    lodserve call crop X=image.npy --attr offsets=0,8,8 --attr shape=3,64,64 -o out.npz
    """
    with connected(address, timeout) as client:
        if path and path.suffix.lower() not in tensor_files.SUFFIXES:
            raise InvalidArgumentError(f"{path}: the name must end in .npz, .json or .npy")
        declaration = client.describe(target)
        try:
            inputs, values = read_inputs(declaration, words, lods), read_attrs(declaration, attrs)
        except InvalidArgumentError as error:
            raise error.within(target) from None
        result = client.run(target, inputs, values, outputs=only)
        if path:
            tensor_files.save(path, result)
    if as_json:
        print_json(tensor_files.json_document(result), indent=None)
    elif path:
        print_lines([*(heading(*output) for output in result.items()), f"Saved to {path}"])
    else:
        for name, tensor in result.items():
            print_lines([heading(name, tensor), *value_lines(tensor)])
