from pathlib import Path

import numpy as np

from lodserve import Tensor
from support.pipelines import load


def test_a_folder_of_format_1_still_gives_its_answers():
    white = np.full((3, 5, 3), 255, np.uint8)
    inputs = {
        "Photo": white,
        "Scan": white,
        "Query": ["a"],
        "Passages": Tensor(["café", "b a"], [[0, 2]]),
        "Rows": [[1, 3]],
    }
    out = load(Path(__file__).with_name("format1"))(inputs, {"sign": "minus", "shifts": [4, 5]})
    np.testing.assert_allclose(out.pop("Pixels").data, np.ones((1, 3, 2, 2)), rtol=1e-6)
    assert {name: (t.data.tolist(), [*map(list, t.lod)]) for name, t in out.items()} == {
        "Size": ([[3, 5]], []),
        "Names": (["dog"], []),
        "Text": (["<a|café|", "<a|b|"], [[0, 2]]),
        "Types": ([0, 0, 0, 1, 1] * 2, [[0, 2], [0, 5, 10]]),
        "Scaled": ([[6, -2]], []),
    }
