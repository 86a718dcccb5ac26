"""The Open Inference Protocol's conventions, from a caller's side."""


def flattened(inputs):
    """An array for each tensor, list item and LoD level, by its name on the wire."""
    arrays = {}
    for name, tensor in inputs.items():
        if isinstance(tensor, list):
            arrays |= flattened({f"{name}.{index}": item for index, item in enumerate(tensor)})
        else:
            arrays[name] = tensor.data
            arrays |= {f"{name}.lod.{k}": level for k, level in enumerate(tensor.lod)}
    return arrays
