"""ONNX Runtime's execution providers. By itself, it falls back to the CPU when one fails."""

from collections import Counter
from typing import Any

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.model import ModelOptions

CPU = "CPUExecutionProvider"


def chosen_providers(runtime: Any, options: ModelOptions) -> list[tuple[str, dict[str, str]]]:
    """Each provider that the step names, with its options. All must be installed."""
    available = runtime.get_available_providers()
    for name in options.providers:
        if name not in available:
            is_known = name in runtime.get_all_providers()
            raise InvalidArgumentError(
                f"providers: this build of ONNX Runtime has no {name}, only {', '.join(available)}"
                + "; install a build that has it in place of onnxruntime" * is_known
            )
    # These providers would otherwise start a thread for every core, or lower the precision.
    defaults = {
        "CUDAExecutionProvider": {"use_tf32": "0"},
        "OpenVINOExecutionProvider": {"num_of_threads": str(options.threads)},
        "XnnpackExecutionProvider": {"intra_op_num_threads": str(options.threads)},
    }
    wanted = options.providers or {CPU: {}}
    return [(name, {**defaults.get(name, {}), **given}) for name, given in wanted.items()]


def check_started(session: Any, options: ModelOptions) -> None:
    for name in options.providers:
        if name not in session.get_providers():
            raise InvalidArgumentError(
                f"providers: {name} is installed, but did not start; check its options, its "
                "device and the libraries that it needs"
            )


def describe_shares(session: Any, options: ModelOptions) -> tuple[list[str], list[str]]:
    """Returns notes and warnings on which provider runs how many nodes.

    ONNX Runtime tells that from version 1.24 on.
    """
    if not (options.providers and hasattr(session, "get_provider_graph_assignment_info")):
        return [], []
    nodes = Counter[str]()
    for part in session.get_provider_graph_assignment_info():
        nodes[part.ep_name] += len(part.get_nodes())
    shares = ", ".join(f"{count} on {name}" for name, count in nodes.items())
    others = [name for name in options.providers if name != CPU]
    if others and not any(nodes[name] for name in others):
        return [], [f"{' and '.join(others)} can run no node of the model, so the CPU runs it all"]
    return [f"of the model's nodes, {shares}"], []
