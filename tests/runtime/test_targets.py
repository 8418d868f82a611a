import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import jaxgraph
from jaxgraph.runtime import targets
from tests.provenance.networks import compiled, residual
from tests.support import ops


def in_a_fresh_process(script):
    """Runs Python as a user would: with JAX left to find its platforms."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    prelude = "import jaxgraph, sys\nfrom jaxgraph.cli.demo_network import build\n"
    command = [sys.executable, "-c", prelude + script]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("target", ["h100", "a100"])
def test_a_gpu_that_is_not_here_gives_its_real_hlo(target):
    program = compiled(residual, target)
    assert "__cudnn$convBiasActivationForward" in program.hlo()
    with pytest.raises(jaxgraph.Error, match="only compiles"):
        program.run(residual()[1])


@pytest.mark.gpu_compiler
def test_the_pipeline_is_chosen_for_the_target():
    assert ops(compiled(residual, "h100")).count("conv") == 3
    on_cpu = ops(compiled(residual, "cpu"))
    assert (on_cpu.count("conv"), on_cpu.count("winograd_conv")) == (0, 1)


@pytest.mark.gpu_compiler
def test_it_needs_no_environment_variable_and_leaves_jax_as_it_was():
    result = in_a_fresh_process(
        "assert 'cudnn' in jaxgraph.load(build()).compile(target='h100').hlo()\n"
        "import jax\n"
        "assert not jax.config.jax_platforms and float(jax.numpy.ones(2).sum()) == 2\n"
    )
    assert result.returncode == 0
    assert "Traceback" not in result.stderr


def test_without_the_extra_the_error_says_how_to_install_it():
    result = in_a_fresh_process(
        "sys.modules['jax_plugins.xla_cuda13'] = None\n"
        "jaxgraph.load(build()).compile(target='h100')"
    )
    assert 'pip install ".[cuda-compile]"' in result.stderr.splitlines()[-1]


def test_the_default_is_jaxs_and_others_are_refused():
    model = jaxgraph.load(residual()[0])
    (output,) = model.compile()(residual()[1]).values()
    assert output.devices() == {jax.devices()[0]}
    with pytest.raises(jaxgraph.Error, match="Did you mean 'h100'"):
        model.compile(target="H100")
    if jax.default_backend() == "cpu":
        with pytest.raises(jaxgraph.Error, match=r'pip install "\.\[cuda\]"'):
            model.compile(target="gpu")


@pytest.mark.gpu_compiler
def test_highest_precision_reaches_the_gpus_kernels():
    model = jaxgraph.load(residual()[0])
    assert "{highest" not in model.compile(target="h100").hlo()
    assert "{highest" in model.compile(target="h100", precision="highest").hlo()


@pytest.mark.parametrize("spelling", ["gpu", "cuda", "rocm"])
def test_a_gpu_is_one_however_jax_spells_its_platform(spelling, monkeypatch):
    monkeypatch.setattr(targets, "_default_device", lambda: SimpleNamespace(platform=spelling))
    assert targets.resolve("gpu").platform == targets.resolve(None).name == "gpu"
