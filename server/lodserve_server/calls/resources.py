"""From the settings and the core plan to what each pipeline is granted."""

from lodserve_server.machine.core_plan import CorePlan
from lodserve_server.pipelines.scope import Resources
from lodserve_server.settings import Settings


def resources_for(settings: Settings, plan: CorePlan) -> Resources:
    fastest = min(core.core_class for core in plan.cores)
    cpus = tuple(core.cpu for core in plan.cores if core.core_class == fastest)
    pin, workers = not settings.no_pin, len(plan.cores)
    return Resources(cpus, pin, settings.limits, settings.max_image_pixels, workers)
