import json
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

import lodserve_kernels
from lodserve import InvalidArgumentError, Tensor
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.codec import SERVICE
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.v1 import inference_pb2, target_pb2
from lodserve_server.cli import main, tensor_files
from lodserve_server.cli.serve import serve
from lodserve_server.cli.tensor_text import value_lines
from support.golden import assert_same

SCORES = Tensor(np.float32([1, 2, 3, 1, 1]), [[0, 3, 5]])
WHOLE = "--attr offsets=0 --attr shape=-1"
NMS = (
    "call matrix_nms BBoxes=[[[0,0,1,1]]] Scores=[[[0.5],[0.75]]] "
    "--attr score_threshold=0 --attr nms_top_k=9 --attr keep_top_k=9"
)


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    """Runs a command line in an empty folder. Returns what it printed, or its one error line."""
    monkeypatch.chdir(tmp_path)

    def run(line, *, fails=False, address=server.address):
        runner = CliRunner(env={"LODSERVE_ADDRESS": address}, catch_exceptions=False)
        result = runner.invoke(main, shlex.split(line))
        assert result.exit_code == int(fails), result.output
        if fails and "--json" not in line:
            assert result.stdout == ""
            assert len(result.stderr.splitlines()) == 1
        return result.output

    return run


@pytest.fixture
def dead_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def outputs(cli, line):
    return json.loads(cli(f"{line} --json"))["tensors"]


def test_call_prints_sequences(cli):
    assert cli("call sequence_softmax 'X=[1,2,3,1,1]' --lod 'X=[[0,3,5]]'").splitlines() == [
        "Out: float32 [5], LoD [[0, 3, 5]]",
        "  sequence 0: [0.090031, 0.244728, 0.665241]",
        "  sequence 1: [0.5, 0.5]",
    ]


def test_nested_and_many_sequences_are_shown_as_such():
    assert list(value_lines(Tensor([1, 2, 3], [[0, 1, 3], [0, 2, 2, 3]]))) == [
        "  sequence 0:",
        "    sequence 0: [1, 2]",
        "  sequence 1:",
        "    sequence 0: []",
        "    sequence 1: [3]",
    ]
    lines = list(value_lines(Tensor.from_lengths(np.arange(100), [1] * 100)))
    assert lines[9:12] == ["  sequence 9: [9]", "  ... 80 more", "  sequence 90: [90]"]


@pytest.mark.parametrize(
    "words",
    [
        "X=[1,2,3,1,1] --lod X=0,3,5",
        "1,2,3,1,1 --lod [0,3,5]",
        """'X={"data": [1,2,3,1,1], "lod": [[0,3,5]]}'""",
        "X=x.npy --lod 0,3,5",
        "x.npy --lod several.npz:offsets",
        "X=several.npz --lod 0,3,5",
        "X=several.npz:X --lod 0,3,5",
        "slots.npz",
        "slots.json",
        "X=slots.json",
    ],
)
def test_every_way_to_give_an_input(cli, tmp_path, words):
    np.save("x.npy", SCORES.data.astype(">f8"))
    np.savez_compressed("several.npz", X=SCORES.data, offsets=SCORES.lod[0], unused=[None])
    np.savez("slots.npz", **{"X": SCORES.data, "X.lod.0": SCORES.lod[0]})
    (tmp_path / "slots.json").write_text('{"X": {"data": [1, 2, 3, 1, 1], "lod": [[0, 3, 5]]}}')
    out = outputs(cli, f"call sequence_softmax {words}")["Out"]
    assert out["lod"] == [[0, 3, 5]]
    assert out["data"] == pytest.approx([0.0900306, 0.2447285, 0.665241, 0.5, 0.5], abs=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_other_systems_save_it(cli, tmp_path, encoding):
    (tmp_path / "X.JSON").write_bytes("[1,\r\n 2]\r\n".encode(encoding))
    assert outputs(cli, f"call crop X=X.JSON {WHOLE}")["Out"]["data"] == [1, 2]


@pytest.mark.parametrize("shape", ["1,2", "[1,2]", "'[1, 2]'", "'(1, -1)'"])
def test_list_attributes(cli, shape):
    line = f"call crop X=[[1,2,3],[4,5,6]] --attr offsets=1,1 --attr shape={shape}"
    assert outputs(cli, line)["Out"]["data"] == [[5, 6]]


def test_attributes_take_their_declared_types(cli):
    line = f"{NMS} --attr normalized=False --attr background_label=-1 --only RoisNum"
    assert outputs(cli, line) == {
        "RoisNum": {"dtype": "int32", "shape": [1], "lod": [], "data": [2]}
    }


@pytest.mark.parametrize("name", ["out.npz", "out.json"])
def test_a_saved_result_is_an_input(cli, tmp_path, name):
    assert f"Saved to {name}" in cli(f"call sequence_softmax X=[1,2,3,1,1] --lod 0,3,5 -o {name}")
    once = lodserve_kernels.run("sequence_softmax", {"X": SCORES})["Out"]
    assert_same(tensor_files.load_all(tmp_path / name)["Out"], once)
    twice = lodserve_kernels.run("sequence_softmax", {"X": once})["Out"]
    for words in (name, f"X={name}", f"X={name}:Out"):
        assert outputs(cli, f"call sequence_softmax {words}")["Out"]["data"] == twice.data.tolist()


def test_npy_refuses_what_it_would_lose(cli, tmp_path):
    cli(f"{NMS} --only RoisNum -o out.npy")
    assert "RoisNum" in cli(f"{NMS} -o out.npy", fails=True)
    assert "Out.lod.0" in cli(f"{NMS} --only Out -o out.npy", fails=True)
    assert np.load("out.npy").tolist() == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["out.npy"]


@pytest.mark.parametrize("suffix", [".npz", ".json"])
def test_files_keep_dtype_shape_and_lod(tmp_path, suffix):
    tensors = {dtype: Tensor(np.eye(2, dtype=dtype), [[0, 2], [0, 0, 2]]) for dtype in NUMERIC} | {
        "extremes": Tensor(np.array([0, 2**64 - 1], np.uint64)),
        "not finite": Tensor(np.float32([np.nan, np.inf, -np.inf, 1e-45, 0.1])),
        "empty": Tensor(np.zeros((0, 6), np.float32), [[0, 0]]),
        "file": Tensor(np.float16(2)),
        "data": Tensor([[b"\xff\0", b""], [b"\0", b"a"]]),
        "strings": Tensor(["NaN", "猫\0", ""]),
    }
    path = tmp_path / f"all{suffix}"
    tensor_files.save(path, tensors)
    loaded = tensor_files.load_all(path)
    assert list(loaded) == list(tensors)
    for name, tensor in tensors.items():
        assert_same(loaded[name], tensor)
    if suffix == ".json":
        json.loads(path.read_text(), parse_constant=pytest.fail)


def test_format_1_stays_readable_and_later_ones_are_refused(tmp_path):
    def write(version):
        arrays = {"lodserve_format": version, "Out": SCORES.data, "Out.lod.0": [0, 3, 5]}
        np.savez(tmp_path / "a.npz", **arrays)
        tensor = {"dtype": "float32", "shape": [5], "lod": [[0, 3, 5]], "data": [1, 2, 3, 1, 1]}
        document = {"lodserve_format": version, "tensors": {"Out": tensor}}
        (tmp_path / "a.json").write_text(json.dumps(document))
        return tmp_path / "a.npz", tmp_path / "a.json"

    for path in write(1):
        assert_same(tensor_files.load_all(path)["Out"], SCORES)
    for path in write(tensor_files.VERSION + 1):
        with pytest.raises(InvalidArgumentError, match="upgrade lodserve"):
            tensor_files.load_all(path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("crp X=[1]", "did you mean 'crop'"),
        ("crop x=[1]", "did you mean 'X'"),
        ("crop X=[1] X=[2]", "input X is given twice"),
        ("crop X=[1,", "input X: not valid JSON"),
        ("crop X=[[1],[2,3]]", "rows differ in length"),
        ("crop X=[1,null]", "holds 1 and None"),
        ("""crop 'X={"data":[300],"dtype":"uint8"}'""", "300, which is out of range for uint8"),
        ("""crop 'X={"data":[1.5],"dtype":"int32"}'""", "1.5, which is not of dtype int32"),
        ("""crop 'X={"data":[1],"shape":[2]}'""", "shape [2] does not fit"),
        ("""crop 'X={"data":[1],"LoD":[[0,1]]}'""", "did you mean 'lod'"),
        ("""crop 'X={"data":[1],"data":[2]}'""", "'data' appears 2 times"),
        ("crop X=table.csv", "neither JSON"),
        ("crop X=absent.npy", "absent.npy: No such file"),
        ("crop X=junk.npz", "junk.npz: cannot be read as .npz"),
        ("crop X=pickled.npy", "pickled.npy: cannot be read as .npy"),
        ("crop X=two.npz", "holds a, b; choose one"),
        ("crop X=two.npz:c", "unknown key 'c'"),
        ("crop X=two.npz:b", "b.lod.0 is missing"),
        ("crop X=[1] --attr shape", "NAME=VALUE"),
        ("crop X=[1] --attr shap=1", "did you mean 'shape'"),
        ("crop X=[1] --attr shape=1.5", "must be of type int list"),
        ("crop X=[1] --attr offsets=1 --attr shape=1", "exceeds dimension 0"),
        ("crop X=[1,2,3] --lod 2,1", "these look like lengths"),
        ("crop X=[1] --lod Y=0,1", "no such input is given"),
        ("crop X=[1] Y=[1] --lod 0,1", "--lod SLOT=OFFSETS"),
        ("crop X=[1] --lod 0,1 --lod 0,1", "one --lod for each"),
        ("matrix_nms [1]", "SLOT=VALUE"),
        ("crop X=[1] -o out.txt", "must end in .npz"),
        (f"crop X=[1] {WHOLE} -o absent/out.npz", "No such file"),
    ],
)
def test_a_mistake_gets_one_clear_line(cli, tmp_path, words, message):
    (tmp_path / "junk.npz").write_text("junk")
    np.save("pickled.npy", np.array([None]))
    np.savez("two.npz", **{"a": [1], "b": [1], "b.lod.1": [0, 1]})
    assert message in cli(f"call {words}", fails=True)


@pytest.mark.parametrize("offset", [6, 8, 10], ids=["version", "encryption", "compression"])
def test_an_archive_that_zipfile_does_not_support_is_refused(tmp_path, offset):
    np.savez(path := tmp_path / "odd.npz", X=[1])
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + offset] = 77
    path.write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=r"cannot be read as \.npz"):
        tensor_files.load_all(path)


@pytest.mark.parametrize("order", "<>")
def test_saved_text_beyond_unicode_is_refused(tmp_path, order):
    path = tmp_path / "text.npy"
    np.save(path, np.array([0x10FFFF], f"{order}u4").view(f"{order}U1"))
    assert tensor_files.load_all(path)[""].data.tolist() == ["\U0010ffff"]
    np.save(path, np.array([0x110000], f"{order}u4").view(f"{order}U1"))
    with pytest.raises(InvalidArgumentError, match="its text is not valid Unicode"):
        tensor_files.load_all(path)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_line_that_ops_suggests_gives_the_examples_result(cli, name):
    line = cli(f"ops {name}", address=None).rpartition("Try: lodserve ")[2]
    example = OPERATORS[name].signature.example
    want = lodserve_kernels.run(name, example.inputs, example.attrs)
    got = outputs(cli, line)
    assert {slot: got[slot]["data"] for slot in got} == {s: want[s].data.tolist() for s in want}


def test_ops_says_the_same_with_and_without_a_server(cli):
    assert cli("ops", address=None) == cli("ops")
    listed = json.loads(cli("ops --json", address=None))
    assert listed == json.loads(cli("ops --json"))
    assert [target["name"] for target in listed] == list(OPERATORS)
    text = " ".join(cli("ops matrix_nms", address=None).split())
    for part in ("BBoxes float32, rank 3", "RoisNum int32", "normalized bool true", "LoD: "):
        assert part in text
    assert "did you mean 'crop'" in cli("ops crp", address=None, fails=True)


def test_status_and_health(cli):
    cli(f"call crop X=[1] {WHOLE}")
    state = json.loads(cli("status --json"))
    assert next(t for t in state["targets"] if t["target"] == "crop")["requests"]["OK"] >= 1
    assert all(word in cli("status") for word in (state["isa"], "lodserve-w0", "crop"))
    assert cli("health").endswith(" is serving\n")
    assert json.loads(cli("health --json"))["serving"] is True


def test_an_absent_server_is_named(cli, dead_address):
    for line in ("health", "status", "ops", "call crop X=[1]"):
        assert dead_address in cli(f"{line} --address {dead_address}", fails=True)
    assert json.loads(cli("health --json", address=dead_address, fails=True))["serving"] is False


def test_a_servers_text_is_escaped(cli):
    text = "[red]\x1b[2J\x9b\n"
    replies = {
        "ListTargets": inference_pb2.ListTargetsResponse(targets=[target_pb2.Target(name=text)]),
        "Status": inference_pb2.StatusResponse(version=text),
    }
    handlers = {name: lambda *_, r=reply: r.SerializeToString() for name, reply in replies.items()}
    handlers["Describe"] = lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, text)
    mock = grpc.server(ThreadPoolExecutor(1))
    mock.add_registered_method_handlers(
        SERVICE, {name: grpc.unary_unary_rpc_method_handler(h) for name, h in handlers.items()}
    )
    address = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}"
    mock.start()
    try:
        for line, fails in (("ops", False), ("status", False), ("call crop", True)):
            assert r"[red]\x1b[2J\x9b\n" in cli(line, address=address, fails=fails)
    finally:
        mock.stop(None).wait()


def test_commands_need_no_compiled_module(server):
    script = f"""
import sys
sys.modules["lodserve_kernels._native"] = None
from lodserve_server.cli import main
for line in ("health", "status", "call crop X=[7] {WHOLE}"):
    main([*line.split(), "--address", "{server.address}"], standalone_mode=False)
main(["ops", "crop"])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(part in printed for part in ("is serving", "lodserve-w0", "[7]", "Try: "))


@pytest.mark.parametrize(
    ("words", "variable", "expected"),
    [([], "", False), (["--no-pin"], "", True), ([], "true", True), ([], "false", False)],
)
def test_a_flag_is_set_by_its_name_or_its_variable(words, variable, expected, monkeypatch):
    monkeypatch.setenv("LODSERVE_NO_PIN", variable)
    assert serve.make_context("serve", list(words)).params["no_pin"] is expected
