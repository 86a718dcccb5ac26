"""The default settings, with the limits fitted to this box."""

from typing import Any

from lodserve_server.machine.core_plan import plan_cores
from lodserve_server.machine.sensors import memory_limit
from lodserve_server.settings import Settings


def default_settings(cores: str = "auto") -> Settings:
    """The settings of `lodserve serve --cores CORES` on this box."""
    return Settings(cores=cores, **defaults_for(memory_limit(), len(plan_cores(cores).cores)))


def defaults_for(memory: int, workers: int) -> dict[str, Any]:
    """Lower limits for a small box, so that a call at the limits fits on every worker at once."""
    share = memory // 2 // max(workers, 2)
    bytes_per_pixel = 10  # Pillow's copy, a turned or converted one, and ours.
    return {
        "max_message_size": min(Settings.max_message_size, memory // 8),
        "max_output_size": min(Settings.max_output_size, share),
        "max_image_pixels": min(Settings.max_image_pixels, share // bytes_per_pixel),
    }
