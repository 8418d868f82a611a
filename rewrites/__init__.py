"""Rewrite rules. The names here are what a rule of your own needs; the modules are private."""

from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.pattern import AnyOf, Const, Op, Scalar
from jaxgraph.rewrites.engine.rules import Declined, Rule, rule

__all__ = ["AnyOf", "Builder", "Const", "Declined", "Op", "Rule", "Scalar", "rule"]
