"""Which training samples most influenced a query: gradients in, influence scores out."""

from ._score import Progress, ifvp, plan, score, self_influence

__all__ = ["Progress", "ifvp", "plan", "score", "self_influence"]
