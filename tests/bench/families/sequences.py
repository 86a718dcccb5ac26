import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import Tensor


def rows():
    tokens, source = data.workload(
        "embed_tokens",
        otherwise=lambda: {"X": data.normal(1280, 384), "LoD": np.arange(0, 1281, 80)},
    )
    x = Tensor(tokens["X"], [tokens["LoD"]])
    yield from pools("16 texts of token embeddings", x, source)
    yield from moves("16 texts of token embeddings", x, source)

    lengths = data.rng().integers(1, 51, 4000)
    x = Tensor.from_lengths(data.normal(lengths.sum(), 1), lengths)
    yield from pools("4000 sequences of 1-50", x, "seeded")
    yield from moves("4000 sequences of 1-50", x, "seeded")

    yield Row(
        "sequence_mask",
        "4000 lengths of 1-50",
        {"X": lengths},
        {"out_dtype": 3},
        peers=[
            peers.numpy(lambda: (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)),
            legacy("sequence_mask", lambda op, X: op(X, None, "maxlen", -1, "out_dtype", 3)),
        ],
    )
    paths = data.rng().integers(0, 4, (256 * 80, 1))
    yield Row(
        "ctc_align",
        "256 paths of 80",
        {"Input": Tensor.from_lengths(paths, [80] * 256)},
        peers=[legacy("ctc_align", lambda op, Input: op(Input))],
    )


def legacy(name, call):
    return peers.paddle(
        lambda paddle, **inputs: call(getattr(paddle._legacy_C_ops, name), **inputs)
    )


def pools(work, x, source):
    starts, lengths = x.lod[0][:-1], np.diff(x.lod[0]).astype(np.float32)[:, None]
    parts = x.sequences()
    for pooltype, reduce_all, reduce_one in (
        ("AVERAGE", lambda: np.add.reduceat(x.data, starts) / lengths, np.mean),
        ("MAX", lambda: np.maximum.reduceat(x.data, starts), np.max),
    ):
        yield Row(
            "sequence_pool",
            f"{pooltype}, {work}",
            {"X": x},
            {"pooltype": pooltype},
            peers=[
                peers.numpy(reduce_all),
                peers.numpy(lambda reduce: np.stack([reduce(p, 0) for p in parts]), reduce_one),
                peers.paddle(paddle_pool, pooltype),
            ],
            data=source,
            atol=1e-5,
        )


def paddle_pool(paddle, pooltype, X):
    return paddle._legacy_C_ops.sequence_pool(X, "pooltype", pooltype)[0]


def moves(work, x, source):
    lengths = np.diff(x.lod[0])
    valid = np.arange(lengths.max()) < lengths[:, None]
    firsts = x.data[x.lod[0][:-1]]

    def pad():
        out = np.zeros((*valid.shape, x.data.shape[1]), np.float32)
        out[valid] = x.data
        return out

    def row(op, inputs, paddle_call, *others):
        sides = [legacy(op, paddle_call), *map(peers.numpy, others)]
        return Row(op, work, inputs, peers=sides, data=source, copy=True, rtol=0, atol=0)

    padded = pad()
    yield row(
        "sequence_pad",
        {"X": x, "PadValue": np.float32([0])},
        lambda op, X, PadValue: op(X, PadValue, "padded_length", -1),
        pad,
    )
    yield row(
        "sequence_unpad",
        {"X": padded, "Length": lengths},
        lambda op, X, Length: op(X, Length),
        lambda: padded[valid],
    )
    for name in ("sequence_expand", "sequence_expand_as"):
        yield row(
            name,
            {"X": firsts, "Y": x},
            lambda op, X, Y: op(X, Y),
            lambda: firsts.repeat(lengths, 0),
        )
    yield row("sequence_reverse", {"X": x}, lambda op, X: op(X))
    yield row("sequence_concat", {"X": [x, x]}, lambda op, X: op(X))
