"""What a program does with its devices."""

import re

_COLLECTIVE = re.compile(
    r"%(\S+) = .*? (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-start|-done)?\("
)


def collectives(program):
    """Each collective's kind and nodes. Their kernels must be those that the HLO's text shows."""
    kernels = {kernel.name: kernel for kernel in program.kernels()}
    found = {name: kind for name, kind in _COLLECTIVE.findall(program.hlo()) if name in kernels}
    assert {name: kernels[name].kind for name in found} == found
    return {(kind, *sorted(kernels[name].nodes)) for name, kind in found.items()}


def shares(program):
    """Into how many parts the devices have divided each weight, by its first initializer."""
    weights = program._runner.first.executable._device_weights.by_name()
    return {name: x.size // x.addressable_shards[0].data.size for name, x in weights.items()}
