from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lodserve import InvalidArgumentError, Tensor


@pytest.fixture(scope="module")
def client(serve):
    return serve("embed", "rerank")


def embed(client, texts):
    return client.run("embed", {"Texts": texts}, timeout=300)["Out"].data


def rerank(client, queries, passages):
    inputs = {"Queries": queries, "Passages": passages}
    return client.run("rerank", inputs, timeout=300)


def test_embed_gives_the_reference_vectors(client, workloads):
    reference = np.load(workloads / "embed_tokens.npz")
    tokens = Tensor(reference["X"], [reference["LoD"]]).sequences()
    means = np.array([rows.mean(0, dtype=np.float64) for rows in tokens])
    vectors = embed(client, reference["Texts"])
    np.testing.assert_allclose(vectors, means / np.linalg.norm(means, axis=1)[:, None], atol=1e-5)
    assert (vectors[1:] @ vectors[0]).max() == pytest.approx(0.6756, abs=1e-4)


def test_embed_takes_any_text(client):
    vectors = embed(client, ["", "café 猫 🐈\0", "word " * 254, "word " * 500_000])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(vectors[3], vectors[2], atol=1e-5)
    assert embed(client, []).shape == (0, 384)


def test_rerank_gives_the_reference_scores(client, workloads):
    reference = np.load(workloads / "rerank_scores.npz")
    out = rerank(client, reference["Queries"], Tensor(reference["Passages"], [reference["LoD"]]))
    np.testing.assert_allclose(out["Logits"].data, reference["X"], atol=1e-4)
    assert out["Out"].lod[0].tolist() == reference["LoD"].tolist()
    shares = out["Out"].sequences()
    assert [shares[0].max(), shares[6].max()] == pytest.approx([0.894, 0.9989], abs=5e-4)


def test_rerank_takes_a_query_without_passages_but_not_passages_without_a_query(client):
    passages = Tensor(["It purrs."], [[0, 0, 1]])
    shares = rerank(client, ["dog", "cat"], passages)["Out"]
    assert [rows.tolist() for rows in shares.sequences()] == [[], [[1.0]]]
    with pytest.raises(InvalidArgumentError, match="Passages has 2 sequences"):
        rerank(client, ["cat"], passages)


@pytest.mark.parametrize("name", ["embed", "rerank"])
def test_concurrent_calls_get_what_they_get_alone(client, workloads, name):
    texts = np.load(workloads / "embed_tokens.npz")["Texts"].tolist()

    def call(index):
        own = [text[: 20 + 5 * index] for text in texts[index : index + 1 + index % 3]]
        if name == "embed":
            return embed(client, own)
        return rerank(client, [texts[-index][:30]], Tensor(own, [[0, len(own)]]))["Logits"].data

    with ThreadPoolExecutor(16) as callers:
        together = list(callers.map(call, range(16)))
    for index, answer in enumerate(together):
        np.testing.assert_allclose(answer, call(index), rtol=0, atol=1e-4)
