"""One of two processes that share a mesh: `python -m tests.sharding.one_of_two PORT ID`."""

import functools
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jaxlib import _jax

import jaxgraph
from tests.provenance import networks
from tests.support import assert_same, floats, oracle, parse


def join(port, id):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # JAX has no option for this, and would take the address of the machine's name.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        return jax.make_mesh((2, 2), ("data", "model"))


def check_global_arrays(mesh, id):
    proto = parse(
        "g (float[4,8] x, int64[4] n) => (y, m) { h = MatMul(x, a) y = MatMul(h, b) m = Neg(n) }",
        a=floats(8, 16),
        b=floats(16, 8),
    )
    feed = {"x": floats(4, 8), "n": np.arange(4) << 40}
    options = {
        "mesh": mesh,
        "shardings": {"[xn]": P("data"), "a": P(None, "model"), "b": P("model")},
    }
    model, expected = jaxgraph.load(proto), oracle(proto, feed)
    program = model.compile(**options)
    assert_same(program.run(feed), expected)

    own_rows = feed["x"][2 * id : 2 * id + 2]
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("data")), own_rows)
    y = program(feed | {"x": x})["y"]
    assert not y.is_fully_addressable
    for shard in y.addressable_shards:
        assert_same(np.asarray(shard.data), expected["y"][shard.index])
    assert program.profile(feed, runs=1).named_fraction == 1

    with pytest.raises(jaxgraph.Error, match="the same NumPy array in each"):
        program.run(feed | {"x": feed["x"] + id})
    with pytest.raises(jaxgraph.Error, match="runs in one process"):
        program.dump(feed)
    with pytest.raises(jaxgraph.Error, match="runs in one process"):
        model.verify(feed, **options)


def check_stages(mesh):
    proto, feed = networks.staged()
    x = jax.device_put(feed["x"], jax.NamedSharding(mesh, P("data")))
    outputs = jaxgraph.load(proto).run(feed | {"x": x}, mesh=mesh, shardings={"x": P("data")})
    assert_same(outputs, oracle(proto, feed))


def check_random_ops(mesh):
    model = jaxgraph.load(parse("g () => (y) { y = RandomUniform<shape = [4]>() }"))
    with pytest.raises(jaxgraph.Error, match="the same seed"):
        model.run({}, mesh=mesh)
    assert len(set(model.run({}, mesh=mesh, seed=1)["y"])) == 4


if __name__ == "__main__":
    port, id = map(int, sys.argv[1:])
    mesh = join(port, id)
    check_global_arrays(mesh, id)
    check_stages(mesh)
    check_random_ops(mesh)
