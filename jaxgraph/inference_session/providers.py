"""ONNX Runtime's execution providers as targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.inference_session.options import warn
from jaxgraph.runtime import targets

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_GPUS = (CUDA, "TensorrtExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


def with_settings(
    providers: Providers | None, settings: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if not isinstance(providers, list | tuple | None):
        raise Error(f"providers must be a list of names, not {providers!r}")
    given = list(providers or ())
    if settings and (len(settings) != len(given) or not all(isinstance(x, str) for x in given)):
        raise Error("provider_options needs a list of providers' names, and a mapping for each")
    pairs = list(zip(given, settings, strict=True)) if settings else given
    checked: list[Any] = [(each, {}) if isinstance(each, str) else each for each in pairs]
    for each in checked:
        if not (isinstance(each, tuple) and len(each) == 2 and isinstance(each[1], Mapping)):
            raise Error(f"a provider is a name, or a name and a mapping of options, not {each!r}")
    return checked


def target_of(provider: str, settings: dict[str, Any]) -> targets.Target | None:
    if provider != CPU and provider not in _GPUS:
        warn(f"the provider {provider!r} is skipped: jaxgraph runs on a CPU or a GPU")
        return None
    try:
        target = targets.resolve("cpu" if provider == CPU else "gpu")
    except Error as error:
        warn(f"the provider {provider!r} is skipped: {error}")
        return None
    if provider != CPU and "device_id" in settings:
        devices = {str(x.local_hardware_id): x for x in target.device.client.local_devices()}
        if (id := str(settings.pop("device_id"))) not in devices:
            raise Error(f"there is no GPU with the device_id {id}, only {', '.join(devices)}")
        target = targets.Target(target.name, devices[id])
    for name in settings:
        warn(f"the option {name!r} of {provider} has no effect in jaxgraph")
    return target
