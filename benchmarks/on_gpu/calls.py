"""Time calls of the networks that keep no state."""

from __future__ import annotations

import copy
import functools
import io
import warnings

import jax
import torch

import jaxgraph
from benchmarks import networks
from benchmarks.on_gpu.cases import STREAM, Case, Result
from benchmarks.on_gpu.device import Call, Device, allow_tf32, largest_error

Feed = dict[str, torch.Tensor]

_network = functools.cache(networks.build)


class Calls:
    """Each peer's call returns the output for each feed."""

    def __init__(self, case: Case, device: Device) -> None:
        self.case, self.device, self.is_stream = case, device, case.network == STREAM
        self.network = _network("bert" if self.is_stream else case.network, device.on_cpu)
        self.feeds = self._feeds()

    def measure(self) -> Result:
        allow_tf32(False)
        expected = self._pytorch_call(self._on_device(torch.float32))()
        calls = {"jaxgraph": self._jaxgraph(), **self._pytorch()}
        rounds = (3, 5) if self.is_stream else (10, 50)
        seconds = {
            peer: self.device.median(call, *rounds) / len(self.feeds)
            for peer, call in calls.items()
        }
        # Checked after the timing, when the CUDA graph is the one that runs.
        errors = {peer: largest_error(call(), expected) for peer, call in calls.items()}
        return Result(seconds, errors)

    def warm_cache(self) -> None:
        del self.feeds[1:]
        self._pytorch()["compiled"]()

    def _feeds(self) -> list[Feed]:
        network = self.network
        torch.manual_seed(self.case.batch)
        if not self.is_stream:
            return [network.inputs(self.case.batch)]
        longest = network.config.tokens  # log-normal lengths, around a quarter of that
        lengths = (torch.randn(2 if self.device.on_cpu else 64) * 0.6).exp() * longest / 4
        lengths = lengths.long().clamp(max(longest // 8, 2), longest).tolist()
        return [{k: x[:, :n].clone() for k, x in network.inputs(1).items()} for n in lengths]

    def _pytorch(self) -> dict[str, Call]:
        """In its fastest form: channels last, and in half precision the whole network."""
        allow_tf32(True)
        is_half = self.case.precision == "bfloat16"
        eager = self._on_device(torch.bfloat16 if is_half else torch.float32)
        peers = {"eager": eager, "compiled": self.device.compile(eager)}
        return {peer: self._pytorch_call(network) for peer, network in peers.items()}

    def _on_device(self, dtype: torch.dtype) -> torch.nn.Module:
        network = copy.deepcopy(self.network)
        return network.to(self.device.name, dtype, memory_format=torch.channels_last)

    def _pytorch_call(self, network: Call) -> Call:
        if self.is_stream:

            def query(feed: Feed) -> torch.Tensor:
                tensors = [x.to(self.device.name) for x in feed.values()]
                for x in tensors:  # one compilation, and a CUDA graph for each length
                    torch._dynamo.maybe_mark_dynamic(x, 1)
                return network(*tensors).cpu()

            return lambda: list(map(query, self.feeds))
        held = [x.to(self.device.name, copy=True) for x in self.feeds[0].values()]
        for x in held:  # or a CUDA graph would copy it in each call
            torch._dynamo.mark_static_address(x)

        def call() -> list[torch.Tensor]:
            output = network(*held)
            self.device.synchronize()
            return [output]

        return call

    def _jaxgraph(self) -> Call:
        case, target = self.case, self.device.target
        feeds = [{name: x.numpy() for name, x in feed.items()} for feed in self.feeds]
        precision = None if case.precision == "tf32" else case.precision
        options = {"target": target, "precision": precision, "strict": True}
        model = jaxgraph.load(_exported(self.network))
        if self.is_stream:
            lengths = [feed["input_ids"].shape[1] for feed in feeds]
            dims = {"batch": 1, "sequence": range(min(lengths), max(lengths) + 1)}
            program = model.compile(dims=dims, **options)
            return lambda: [program.run(feed)["output"] for feed in feeds]
        program = model.compile(feeds[0], **options, tune=case.tune)
        for trial in program.tuning:
            print(f"  {trial}", flush=True)
        with jax.enable_x64(True):
            feed = jax.device_put(feeds[0], jax.devices(target)[0])
        return lambda: [program(feed)["output"].block_until_ready()]


@functools.cache
def _exported(network: torch.nn.Module) -> bytes:
    inputs, file = network.inputs(2), io.BytesIO()
    axes = {0: "batch", 1: "sequence"} if isinstance(network, networks.Bert) else {0: "batch"}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=dict.fromkeys((*inputs, "output"), axes),
            opset_version=17,
            dynamo=False,  # the other exporter needs onnxscript, and takes longer
        )
    return file.getvalue()
