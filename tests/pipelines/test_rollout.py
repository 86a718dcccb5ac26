"""Versions, the manual's ways to swap a folder, and folders that are written into."""

import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest

from lodserve import Client
from lodserve_proto.oip import SERVICE, oip_pb2
from lodserve_server import load_pipeline, version
from support.pipelines import scaling_model, write_pipeline
from support.server import Server, wait_until

MANUAL = (Path(__file__).parents[2] / "docs/pipelines.md").read_text()
SWAP, ROLL_BACK, RELINK = re.findall(
    r"```sh\n(.*?)```", MANUAL.split("### Replacing a pipeline")[1].split("\n#")[0], re.DOTALL
)
PIPELINE = """
inputs.X = { type = "float32", shape = [-1, 2] }
steps.f = { python = "steps.py:f", inputs.x = "X" }
outputs.Out = "f"
"""
READS = """
import os, pathlib, subprocess, tempfile, time
here = pathlib.Path(__file__).parent
number = int((here / "number.txt").read_text())
def f(x):
    ACTION
    return [number]
"""
X = {"X": np.float32([[1, 1]])}


def write(folder, number, action="pass"):
    steps = READS.replace("ACTION", action)
    return write_pipeline(folder, PIPELINE, steps_py=steps, number_txt=str(number))


def version_of(folder):
    return load_pipeline(folder).run(X).version


def infer(server, name):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, 2]}
    request = oip_pb2.ModelInferRequest(
        model_name=name, inputs=[tensor], raw_input_contents=[X["X"].tobytes()]
    )
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(f"/{SERVICE}/ModelInfer")(request.SerializeToString())
    return oip_pb2.ModelInferResponse.FromString(reply)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("box") / "pipelines"
    root.mkdir()
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server("--pipelines", root, "--reload-interval", 0.02) as running:
        yield running


class Box:
    def __init__(self, client, root):
        self.client, self.root = client, root

    def add(self, name, number, action="pass"):
        write(self.root / f".{name}", number, action).rename(self.root / name)
        self.wait_for(name, number)
        return self.root / name

    def state(self, name):
        return next((each for each in self.client.status().pipelines if each.name == name), None)

    def answer(self, name):
        result = self.client.run(name, X)
        return result["Out"].data.item(), result.version

    def wait_for(self, name, number):
        wait_until(lambda: (state := self.state(name)) and state.ready)
        wait_until(lambda: self.answer(name)[0] == number)

    def wait_for_warning(self, name, text):
        wait_until(lambda: text in "".join(self.state(name).warnings))

    def pass_scans(self):
        """Returns once the server has noticed two later changes."""
        self.add("clock", 0)
        shutil.rmtree(self.root / "clock")
        wait_until(lambda: not self.state("clock"))

    def shell(self, script):
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        subprocess.run(
            ["sh", "-ec", script], cwd=self.root.parent, env=os.environ | env, check=True
        )


@pytest.fixture(scope="module")
def box(server, root):
    with Client(server.address) as client:
        yield Box(client, root)


@contextmanager
def repeating(action):
    """Gives the set of what `action` returns, over and over, while the block runs."""
    seen, done = set(), threading.Event()

    def repeat():
        while not done.wait(0.001):
            seen.add(action())

    with ThreadPoolExecutor() as thread:
        running = thread.submit(repeat)
        try:
            yield seen
        finally:
            done.set()
        running.result()


def test_a_version_follows_the_files_that_count(tmp_path):
    text = PIPELINE + 'steps.m = { model = "../shared.onnx", input = "X" }'
    (tmp_path / "shared.onnx").write_bytes(scaling_model(1))
    folder = write_pipeline(write(tmp_path / "a", 1), text)
    seen = [version_of(folder)]
    copy = shutil.copytree(folder, tmp_path / "b")
    (copy / ".steps.py.swp").touch()
    (copy / "up").symlink_to("..")
    assert version_of(copy) == seen[0]
    for name, content in [
        ("number.txt", b"2"),
        ("a.bin", b""),
        ("../shared.onnx", scaling_model(2)),
    ]:
        (folder / name).write_bytes(content)
        seen.append(version_of(folder))
    assert len(set(seen)) == 4


def test_every_way_to_ask_gives_the_same_version(server, box):
    want = version_of(box.add("asked", 1))
    assert box.answer("asked") == (1, want)
    assert [frame.version for frame in box.client.stream("asked", [X, X])] == [want] * 2
    assert box.state("asked").version == want
    assert server.metric("lodserve_pipeline_info", target="asked", version=want) == 1
    memory = server.metric("lodserve_pipeline_memory_bytes", target="asked", kind="working")
    assert memory == box.state("asked").working_bytes > 0
    for name, expected in [("asked", want), *[("softmax", version())] * 4]:
        assert box.client.run(name, X).version == expected
        reply = infer(server, name)
        assert reply.parameters["lodserve_version"].string_param == expected
        assert reply.model_version == "1"


def test_the_manuals_swap_and_rollback_lose_no_call(box, root):
    old, new = version_of(box.add("detect", 1)), version_of(write(root.parent / "new-detect", 2))
    with repeating(lambda: box.answer("detect")) as seen:
        for script, answer in [(SWAP, (2, new)), (ROLL_BACK, (1, old))] * 2:
            box.shell(script)
            wait_until(lambda answer=answer: box.answer("detect") == answer)
    assert seen <= {(1, old), (2, new)}
    assert not box.state("detect").warnings


def test_the_manuals_link_switches_and_switches_back(box, root):
    for number in (1, 2):
        write(root.parent / f"releases/linked-{number}", number)
    for number in (1, 2, 1):
        box.shell(RELINK.replace("detect-2", f"detect-{number}").replace("detect", "linked"))
        box.wait_for("linked", number)
    box.shell("ln -sf ../releases/linked-2 pipelines/linked")
    box.wait_for_warning("linked", "linked-2 is another pipeline inside")


def test_the_manuals_link_is_not_put_inside_a_real_folder(tmp_path):
    (folder := tmp_path / "pipelines/detect").mkdir(parents=True)
    done = subprocess.run(["sh", "-c", RELINK], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 1
    assert not list(folder.iterdir())


def test_a_config_maps_links_are_followed(box, root, tmp_path):
    volume = root / "mapped"
    volume.mkdir()
    for number in (1, 2):
        files = write_pipeline(volume / f"..{number}", PIPELINE, steps_py="from own.n import f")
        (files / "own").mkdir()
        (files / "own/n.py").write_text(f"f = lambda x: [{number}]")
        want = version_of(files)
        (volume / "..data_tmp").symlink_to(files.name)
        (volume / "..data_tmp").replace(volume / "..data")
        for name in ("own", "steps.py", "pipeline.toml") if number == 1 else ():
            (volume / name).symlink_to(f"..data/{name}")
        box.wait_for("mapped", number)
        assert box.answer("mapped") == (number, want)
    assert not box.state("mapped").warnings


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_swap_in_the_middle_of_a_load_serves_no_mix(box, root, tmp_path, rolls_back):
    name = f"midway{rolls_back}"
    folder = box.add(name, 1)
    slow = f"""
import pathlib, time
def pause(name):
    pathlib.Path("{tmp_path}", name).touch()
    while not pathlib.Path("{tmp_path}", name + ".go").exists(): time.sleep(0.002)
pause("early")
number = int(pathlib.Path(__file__).with_name("number.txt").read_text())
pause("late")
f = lambda x: [20 + number]
"""
    second = write_pipeline(tmp_path / "second", PIPELINE, steps_py=slow, number_txt="2")
    third = write(tmp_path / "third", 3)

    def swap_in(new, old):
        folder.rename(old)
        new.rename(folder)

    with repeating(lambda: box.answer(name)[0]) as seen:
        swap_in(second, tmp_path / "first")
        wait_until((tmp_path / "early").exists)
        swap_in(third, second)
        (tmp_path / "early.go").touch()
        wait_until((tmp_path / "late").exists)
        if rolls_back:
            swap_in(second, third)
        (tmp_path / "late.go").touch()
        box.wait_for(name, 22 if rolls_back else 3)
    assert 23 not in seen
    assert box.answer(name)[1] == version_of(folder)


@pytest.mark.parametrize("inner", ["new", ".new"])
def test_a_folder_moved_into_another_is_reported(server, box, root, inner):
    name = f"outer{inner}"
    before = version_of(box.add(name, 1))
    write(root / ".staged", 2).rename(root / name / inner)
    box.wait_for_warning(name, f"{inner} is another pipeline inside")
    assert box.answer(name) == (1, before)
    wait_until(lambda: re.search(f"has a warning pipeline={name} ", server.output()))


def test_a_pipeline_too_deep_is_reported(server, root):
    write(root / "group/deep", 1)
    wait_until(lambda: "too deep to be served folder=group/deep" in server.output())


WRITERS = {
    "append": "with open(here / 'calls.log', 'a') as log: log.write('x')",
    "numbered": "(here / f'frame-{time.time_ns()}.txt').write_text('x')",
    "replace": "os.replace(tempfile.mkstemp(prefix='.', dir=here)[1], here / 'last')",
    "child": "subprocess.run(['sh', '-c', 'echo x >> child.log'], cwd=here)",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_step_that_writes_into_its_folder_still_reloads_and_only_then(box, tmp_path, name):
    folder = box.add(name, 1, WRITERS[name])
    box.wait_for_warning(name, "into its own folder")
    with repeating(lambda: box.answer(name)) as seen:
        (folder / ".number").write_text("2")
        (folder / ".number").replace(folder / "number.txt")
        box.wait_for(name, 2)
    loaded = box.state(name)
    box.answer(name)
    box.pass_scans()
    assert box.state(name).loaded_at == loaded.loaded_at
    assert len({each for number, each in seen if number == 2} | {loaded.version}) == 1
    assert loaded.version == version_of(write(tmp_path / "fresh", 2, WRITERS[name]))
    assert loaded.version == version_of(shutil.copytree(folder, tmp_path / "used"))


def test_a_load_that_always_changes_a_file_that_it_reads_is_not_repeated_for_ever(box):
    action = WRITERS["child"] + "; (here / 'child.log').read_text()"
    folder = write(box.root / ".circular", 1, action).rename(box.root / "circular")
    error = wait_until(lambda: (state := box.state("circular")) and state.error)
    assert error == "circular: child.log changed during the load"
    loads = (folder / "child.log").read_text()
    box.pass_scans()
    assert (folder / "child.log").read_text() == loads


def test_a_folder_that_never_settles_says_so_and_still_reloads(box):
    folder = box.add("restless", 1)
    with (folder / "other.log").open("ab", 0) as log, repeating(lambda: log.write(b"x")):
        box.wait_for_warning("restless", "never settles: other.log")
        (folder / "number.txt").write_text("2")
        box.wait_for("restless", 2)
    wait_until(lambda: not box.state("restless").warnings)
    wait_until(lambda: box.state("restless").version == version_of(folder))
