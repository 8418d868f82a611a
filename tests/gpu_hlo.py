"""Questions about a GPU's optimized HLO, answered from its text."""

import collections
import importlib.metadata
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.provenance.audit import kernel_texts

HAS_CUDNN = any(importlib.metadata.distributions(name="nvidia-cudnn-cu13"))
needs_cudnn = pytest.mark.skipif(not HAS_CUDNN, reason="needs nvidia-cudnn-cu13")

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_VIEWS = ("bitcast", "reshape")
_MOVES = ("transpose", "copy", "convert", "concatenate", "pad")


def moved_weights(hlo):
    """How often each opcode re-lays, pads or casts a weight matrix at run time, fused or not."""
    computations = {entry or name: body for entry, name, body in _COMPUTATION.findall(hlo)}
    found = collections.Counter()

    def visit(body, positions):
        weights = set()
        # One row times a matrix is a sum of products, which widens each byte in a register.
        is_row_product = positions is not None and re.search(r"ROOT .* s32\S* reduce\(", body)
        for line in body.splitlines():
            name, type, opcode, arguments, tail = _INSTRUCTION.match(line).groups()
            read = [i for i, x in enumerate(re.findall(r"%([\w.-]+)", arguments)) if x in weights]
            if opcode == "parameter" and positions is None:
                sizes = re.findall(r"\d+", re.search(r"\[.*?\]", type)[0])
                if name.startswith("weights") and sum(size != "1" for size in sizes) > 1:
                    weights.add(name)
            elif opcode == "parameter":
                weights.update([name] if int(arguments) in positions else [])
            elif read and (opcode in _VIEWS or (is_row_product and opcode == "convert")):
                weights.add(name)
            elif read and opcode in _MOVES:
                found[opcode] += 1
            elif read and opcode == "fusion":
                visit(computations[re.search(r"calls=%([\w.-]+)", tail)[1]], read)

    visit(computations["ENTRY "], None)
    return dict(found)


def library_calls(hlo, target):
    return [name for name, text in kernel_texts(hlo).items() if f'"__cudnn${target}' in text]


def attention_masks(hlo):
    """For each fused attention: its type of mask, and whether it has a bias."""
    texts = map(kernel_texts(hlo).get, library_calls(hlo, "fmha"))
    return [(re.search(r'"mask_type": ?"(\w+)"', x)[1], "fmhaScaleBias" in x) for x in texts]


def without_triton(program):
    """The HLO if cuBLAS gets every dot, as a real card's autotuning may decide."""
    lowered = program._runner.first.executable.lower()
    return lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()


def between_convolutions(hlo):
    """The opcodes of whatever runs after the first convolution and before the last."""
    texts, convolutions = kernel_texts(hlo), library_calls(hlo, "conv")
    names = list(texts)
    inner = names[names.index(convolutions[0]) : names.index(convolutions[-1])]
    lines = [line for name in inner for line in re.split(r"\n|(?=  %)", texts[name])]
    return {match[3] for match in map(_INSTRUCTION.match, lines) if match}


def cudnn_stand_in(q, k, v, bias, *, scale, is_causal, key_value_seq_lengths, implementation):
    """What cuDNN's attention computes, for running a GPU's graph on the CPU."""
    if bias is not None:
        assert (bias.dtype, bias.shape[2:]) == (q.dtype, (q.shape[1], k.shape[1]))
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2).astype(np.float32) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype(np.float32), k) * scale
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    if (lengths := key_value_seq_lengths) is not None:
        assert (lengths.dtype, lengths.shape) == (np.int32, q.shape[:1])
        scores = jnp.where(np.arange(k.shape[1]) < lengths[:, None, None, None], scores, -np.inf)
    weights = jax.nn.softmax(scores)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).astype(q.dtype)
