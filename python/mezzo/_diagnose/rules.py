"""Spells a set of sites as rules that serve both training and conversion."""

import collections
import functools

from mezzo._config.policy import Policy, with_rules
from mezzo._diagnose.record import FAMILIES, OUTSIDE, Site
from mezzo._diagnose.runs import Runner
from mezzo._diagnose.symptoms import largest

_ONNX_NAMES = {"cat": "concat", "clamp": "clip", "masked_fill": "where", "rsub": "sub"}
_MOST_KIN = 6


def policy_with(given: Policy, sites: list[Site], runner: Runner) -> Policy:
    """`given`, with `sites` in fp32."""
    if not sites:
        return given
    needless = redundant_weights(given, sites, runner)
    weights = [str(site) for site in sites if site.is_weight and site not in needless]
    rules = _op_rules(sites, runner) + _carrier_rules(sites, runner)
    return with_rules(given, rules + ([{"scope": weights, "class": "fp32"}] if weights else []))


def redundant_weights(given: Policy, sites: list[Site], runner: Runner) -> set[Site]:
    """Those among `sites` that the rules for the ops keep in fp32 already."""
    policy, original = with_rules(given, _op_rules(sites, runner))._native, runner.original

    def is_fp32(site: Site) -> bool:
        classes = [cls.__name__ for cls in type(original.owners[site.module]).__mro__]
        stored = policy.weight_type(runner.dtype, classes, str(site), original.weights[site].dim())
        return stored != runner.dtype

    return {site for site in sites if site.is_weight and is_fp32(site)}


def _op_rules(sites: list[Site], runner: Runner) -> list[dict[str, object]]:
    moved = set(sites)
    # A scope covers all that is inside it, so a family's name may reach more than is meant.
    reached: set[tuple[str, str | None]] = set()
    for site in runner.calls.keys() - moved:
        parts = site.module.split(".")
        reached |= {(".".join(parts[: n + 1]), FAMILIES.get(site.op)) for n in range(len(parts))}
    scopes = collections.defaultdict(list)
    for site in (site for site in sites if not site.is_weight):
        family = FAMILIES.get(site.op)
        is_exact = family and runner.work.get(site) and (site.module, family) not in reached
        scopes[(family,) if is_exact else (site.op, *_in_onnx(site.op))].append(site.module)
    return [{"op": ops, "scope": paths, "class": "fp32"} for ops, paths in scopes.items()]


def _carrier_rules(sites: list[Site], runner: Runner) -> list[dict[str, object]]:
    """In training an op follows a value that is past the range into fp32. In ONNX it may not."""
    carriers = [
        site
        for site, calls in runner.calls.items()
        if site not in sites and site.module != OUTSIDE and not runner.work[site]
        if any(largest(call.values) > runner.format.max for call in calls) and _in_onnx(site.op)
        if Policy()._native.decide(site.op, runner.dtype, "", {}).op_class != "fp32"
    ]
    ops = sorted({op for site in carriers for op in _in_onnx(site.op)})
    paths = list(dict.fromkeys(site.module for site in carriers))
    paths = [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
    return [{"op": ops, "scope": paths, "class": "fp32"}] if carriers else []


@functools.cache
def _in_onnx(op: str) -> tuple[str, ...]:
    """The op of the same name, or else the family, if that is of one kind."""
    kin = [o for o, f in FAMILIES.items() if f == FAMILIES.get(op) and o.startswith("onnx::")]
    name = op.partition("::")[2]
    twins = [each for each in kin if each.lower() == f"onnx::{_ONNX_NAMES.get(name, name)}"]
    return tuple(twins or (kin if len(kin) <= _MOST_KIN else ()))
