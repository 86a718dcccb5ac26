"""HTTP requests as the routes read them: a target's name and query, headers, and a body."""

import asyncio
import base64
import gzip
import json
import zlib
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlencode

import numpy as np
from multidict import CIMultiDict
from yarl import URL

from fuzz import files
from fuzz.edits import WORDS, damaged, edited_document
from fuzz.messages import CALLS, LIMITS, REGIONS, TIMINGS, do_work, outcome
from fuzz.reader import Reader
from lodserve_proto.dtypes import dtype_name
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.preparation import Preparation
from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
from lodserve_server.transports.http import json_reading
from lodserve_server.transports.http.bodies import read_body
from lodserve_server.transports.http.oip.infer_exchange import InferExchange
from lodserve_server.transports.http.v1.deepstack import DetectionExchange
from lodserve_server.transports.http.v1.run_exchange import RunExchange
from support.oip import flattened
from support.rest import JSON_LENGTH, binary_request, json_request

# The six values of two pixels pass for one detection.
DETECT = """
format = 2
inputs.Image = "image"
attrs.score_threshold = 0.5
steps.prepare = { op = "prepare_image", Image = "Image", size = [1, 2] }
steps.rows = { op = "reshape", X = "prepare", shape = [-1, 6] }
outputs.Out = "rows"
"""
(FOLDER := files.FOLDER / "detect").mkdir(exist_ok=True)
(FOLDER / FILE_NAME).write_text(DETECT)
CATALOG = Catalog()
CATALOG.install(load_pipeline(FOLDER, files.RESOURCES))
BACKEND = SimpleNamespace(catalog=CATALOG, regions=REGIONS, settings=SimpleNamespace(limits=LIMITS))
LOOP = asyncio.new_event_loop()
PHOTO = files.encoded(("PNG", "RGB"), (4, 3), 1)
PHOTO_TEXT = base64.b64encode(PHOTO).decode()
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
HEADERS = ["Content-Type", "Content-Encoding", "Lodserve-Outputs", "Lodserve-Shape", JSON_LENGTH]
TEXTS = [*WORDS, *MULTIPART.values(), "application/json", "application/x-www-form-urlencoded"]
TEXTS += ["gzip", "deflate", "2,2", "0", "nan", "%ff", '"', "a*=utf-8''%ff", "x; name*0*=a'b'c"]


def framed(target, headers, body):
    lines = [target, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode(errors="surrogatepass") + body


def link_of(content):
    """Stands in for an `HttpLink`. aiohttp too escapes the bytes of a header that are not UTF-8."""
    head, _, body = content.partition(b"\r\n\r\n")
    target, *lines = head.decode(errors="surrogateescape").split("\r\n")
    name, _, query = target.partition("?")
    pieces = iter([body[:9], body[9:], b""])

    async def readany():
        return next(pieces)

    request = SimpleNamespace(
        headers=CIMultiDict(line.partition(": ")[::2] for line in lines),
        query=URL.build(query_string=query, encoded=True).query,
        content=SimpleNamespace(readany=readany),
        content_length=None,
        version=(1, 0),
    )
    params = {"name": name.encode(errors="replace").decode()}
    return SimpleNamespace(request=request, params=params, peer="ipv4:", claim=lambda size: None)


async def answer(kind, link):
    body = await read_body(link.request, LIMITS.max_message_size, "the limit")
    exchange = await kind.read(BACKEND, link, body)
    call = Preparation(CATALOG.find(exchange.target_name()), exchange, LIMITS)
    do_work(call.plan.work, call.args)
    call.encode()
    return await exchange.respond(exchange.seal(TIMINGS))


def read_request(kind, content, reached):
    """A reply must be strict JSON, followed by just the binary data that it announces."""
    link = link_of(content)
    response = LOOP.run_until_complete(answer(kind, link))
    if "Content-Encoding" in link.request.headers:
        reached["compressed body"] += 1
    body = response.body
    if "Content-Encoding" in response.headers:
        body = zlib.decompress(body, 32 + zlib.MAX_WBITS)
    end = int(response.headers.get(JSON_LENGTH, len(body)))
    document = json.loads(body[:end], parse_constant=_refuse_constant)
    if kind is InferExchange:
        described = [output.get("parameters", {}) for output in document["outputs"]]
        assert sum(each.get("binary_data_size", 0) for each in described) == len(body) - end


def _refuse_constant(name):
    raise AssertionError(f"the reply holds a bare {name}")


def read_in_pieces(content, reached):
    """Whatever is read in pieces must be the same when read whole."""

    def read():
        return LOOP.run_until_complete(json_reading.read_json(content, LIMITS, lambda size: None))

    with patch.object(json_reading, "PIECE", 32):
        value = read()
    whole = outcome(lambda: [read()])
    assert isinstance(whole, list), f"read whole, it is {whole}"
    # A long list may be packed on one side only, which changes the types of its numbers.
    if "array(" not in repr(whole):
        assert repr([value]) == repr(whole)


def form(fields):
    parts = [
        b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
        % (name.encode(errors="surrogatepass"), data)
        for name, data in fields
    ]
    return b"".join([*parts, b"--b--\r\n"])


def _plain(value):
    if isinstance(value, list):
        return [*map(_plain, value)]
    return {"data": value.data.tolist(), "lod": [level.tolist() for level in value.lod]}


def _holds_bytes(array):
    return dtype_name(array) == "bytes"


def _as_json(document):
    return json.dumps(document).encode()


def _query(attrs):
    return urlencode({name: json.dumps(value).strip('"') for name, value in attrs.items()})


def _text(rng):
    return rng.choice(TEXTS).encode(errors="surrogatepass")


def build_request(samples, edit_body, rng):
    """`samples` holds targets, headers, and bodies in the form that `edit_body` takes."""
    target, headers, body = rng.choice(samples)
    action = rng.randrange(8)
    body, more = edit_body(body, rng, rng.edits() if action < 5 else ())
    headers = headers | more
    if action == 5:
        headers[rng.choice(HEADERS)] = rng.choice(TEXTS)
    elif action == 6:
        target, _, query = target.partition("?")
        names = [*CATALOG.find(target).signature.attrs, "k"]
        target += f"?{rng.choice([query, ''])}&{rng.choice(names)}={rng.choice(TEXTS)}"
    elif action == 7:
        headers["Content-Encoding"], body = "gzip", damaged(gzip.compress(body, mtime=0), rng)
    return framed(target, headers, body)


def edit_json(document, rng, edits):
    for _ in edits:
        document = edited_document(document, rng)
    return _as_json(document), {}


def edit_binary(parts, rng, edits):
    text, _ = edit_json(parts[0], rng, edits)
    return text + parts[1], {JSON_LENGTH: len(text)}


def edit_form(fields, rng, edits):
    fields = list(fields)
    for _ in edits:
        name, data = fields[index := rng.randrange(len(fields))]
        changes = [
            [(name, data)] * 2,
            [(name, damaged(data or b" ", rng))],
            [(name, _text(rng))],
            [(rng.choice(TEXTS), data)],
            [(f"{name}; {rng.choice(['filename=a', *TEXTS])}", data)],
            [(f"{name}\r\nLodserve-Shape: {rng.choice(TEXTS)}", data)],
        ]
        fields[index : index + 1] = rng.choice(changes)
    return form(fields), {}


def edit_file(content, rng, edits):
    return (damaged(content, rng) if edits else content), {}


def _reader(name, kind, samples, edit_body):
    seeds = []
    for target, headers, body in samples:
        body, more = edit_body(body, None, ())
        seeds.append(framed(target, headers | more, body))
    return Reader(
        name, seeds, partial(build_request, samples, edit_body), partial(read_request, kind)
    )


def _binary_parts(inputs, attrs):
    body, headers = binary_request(inputs, attrs)
    end = int(headers[JSON_LENGTH])
    return json.loads(body[:end]), body[end:]


IN_JSON = [call for call in CALLS if not any(map(_holds_bytes, flattened(call[1]).values()))]
PLAIN = [
    (name, {slot: _plain(value) for slot, value in inputs.items()}, attrs)
    for name, inputs, attrs in IN_JSON
]
DOCUMENTS = [(name, {}, {"inputs": inputs, "attrs": attrs}) for name, inputs, attrs in PLAIN]
DOCUMENTS += [
    ("detect", {}, {"Image": [f"data:image/png;base64,{PHOTO_TEXT}"], "outputs": ["Out"]}),
    ("sequence_reverse", {}, {"data": ["YQ==", ""], "dtype": "bytes", "lod": [0, 2]}),
    ("softmax", {}, [0.5] * 130 + ["NaN"]),
]
FORMS = [
    (f"{name}?{_query(attrs)}", MULTIPART, [(slot, _as_json(x)) for slot, x in inputs.items()])
    for name, inputs, attrs in PLAIN
]
FORMS += [("detect", MULTIPART, [("Image; filename=a", PHOTO), ("score_threshold", b"0.2")])]
FILES = [
    ("detect?score_threshold=0.1", {}, PHOTO),
    ("detect", {}, PHOTO_TEXT.encode()),
    ("detect", {"Lodserve-Shape": "1,2,3"}, bytes(6)),
    ("softmax?axis=0", {"Lodserve-Outputs": "Out"}, files.npy(np.ones((2, 2), "f"))),
    ("softmax", {"Content-Type": "application/x-www-form-urlencoded"}, b"X=[1,2]&axis=0"),
]
INFER_DOCUMENTS = [
    (name, {}, json.loads(json_request(inputs, attrs)[0]) | {"id": "a", "outputs": []})
    for name, inputs, attrs in IN_JSON
]
IMAGE = {"name": "Image", "datatype": "BYTES", "shape": [1], "data": [PHOTO_TEXT]}
BEST = {"name": "Out", "parameters": {"classification": 2}}
INFER_DOCUMENTS += [("detect", {}, {"inputs": [IMAGE], "outputs": [BEST]})]
BINARY = [(name, {}, _binary_parts(inputs, attrs)) for name, inputs, attrs in CALLS]
DEEPSTACK = [("detect", MULTIPART, [("image; filename=a", PHOTO), ("min_confidence", b"0.1")])]
JSON_VALUES = [document for *_, document in DOCUMENTS] + [{"a": ['é\\"😀,]' * 9, None, [[]] * 20]}]

GOALS = ["compressed body"]
READERS = [
    _reader("HTTP JSON", RunExchange, DOCUMENTS, edit_json),
    _reader("HTTP form", RunExchange, FORMS, edit_form),
    _reader("HTTP file", RunExchange, FILES, edit_file),
    _reader("OIP JSON", InferExchange, INFER_DOCUMENTS, edit_json),
    _reader("OIP binary", InferExchange, BINARY, edit_binary),
    _reader("DeepStack", DetectionExchange, DEEPSTACK, edit_form),
    Reader(
        "JSON in pieces",
        [*map(_as_json, JSON_VALUES)],
        lambda rng: damaged(files.build_document(JSON_VALUES, json.dumps, rng), rng),
        read_in_pieces,
    ),
]
