import numpy as np
import pytest

from tests.ops.checks import check_both_ways, check_refused, check_spec, fixed
from tests.support import Fixed, check_op, floats

X = np.abs(floats(2, 3, 4))
KINDS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
every_reduction = pytest.mark.parametrize("op", [f"Reduce{kind}" for kind in KINDS])


@every_reduction
def test_axes_were_an_attribute(op):
    check_both_ways(op, X, opset=7, axes=[0, 2], keepdims=0)


@every_reduction
def test_integers(op):
    check_op(op, np.int32([[3, -7, 9], [8, 2, -4]]), opset=11, axes=[-1])


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceL2", "ReduceLogSumExp"])
def test_a_scalar(op):
    check_op(op, np.float32(2.5), opset=18)


@every_reduction
def test_no_axes_still_does_the_other_steps(op):
    check_op(op, X if op == "ReduceLogSum" else -X, fixed(), opset=18, noop_with_empty_axes=1)


@pytest.mark.parametrize("op", [f"Reduce{kind}" for kind in KINDS if kind != "Mean"])
def test_an_empty_axis(op):
    check_op(op, floats(2, 0), fixed(1), opset=18)


def test_squares_of_halves_do_not_overflow():
    check_spec(np.float16([500]), "ReduceL2", np.float16([300, 400]))


def test_log_sum_exp_of_extremes():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    check_spec(np.logaddexp(*x.T), "ReduceLogSumExp", x, axes=[1], keepdims=0)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_totals(exclusive, reverse):
    node = {"exclusive": exclusive, "reverse": reverse}
    check_both_ways("CumSum", np.int32(X * 9), Fixed(np.int32(-2)), opset=11, **node)
    check_both_ways("CumProd", X, Fixed(np.int64(2)), opset=26, **node)


@pytest.mark.parametrize("shape", [(0, 2), (1, 2)])
def test_an_exclusive_sum_of_a_short_axis(shape):
    check_op("CumSum", floats(*shape), fixed(0), exclusive=1)


def test_a_running_sum_of_halves_is_kept_in_float32():
    expected = np.arange(1, 4001).astype(np.float16)
    check_spec(expected, "CumSum", np.ones(4000, np.float16), fixed(0))


def test_refusals():
    check_refused("out of range", "ReduceL1", X, axes=[3])
    check_refused("one element", "CumSum", X, fixed(0, 1))
    check_refused("out of range", "LogCumSumExp", floats(), opset=29)
