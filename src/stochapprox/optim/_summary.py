"""A table of which rule each parameter gets."""

from collections import Counter

from stochapprox.optim._settings import Group, param_names, read_structure, rules

# For a group that no optimizer has completed yet. Any mode would do: the table does not name it.
_LEFT_OPEN = {
    "mode": "m",
    "block": "coordinate",
    "signal_fraction": False,
    "direction": None,
    "state_dtype": None,
    "backend": "auto",
}


def of_groups(groups: list[Group]) -> str:
    """Settings that a group leaves to the optimizer show as "default"."""
    rows = [["parameter", "shape", "rule", "weight decay"]]
    counts: Counter[str] = Counter()
    for index, group in enumerate(groups):
        params = group["params"]
        names = param_names(group) or [f"{index}.{position}" for position in range(len(params))]
        decay = str(group.get("weight_decay", "default"))
        rule_of = rules(group, read_structure(_LEFT_OPEN | group))
        for name, param in zip(names, params, strict=True):
            if param not in rule_of:
                rows.append([name, "not known yet", "", decay])
                continue
            rule, detail = rule_of[param].describe()
            if rule.startswith("mode ") and "mode" not in group:
                rule = "default mode"
            shape = " × ".join(map(str, param.shape))
            rows.append([name, shape, f"{rule} ({detail})" if detail else rule, decay])
            counts[rule] += param.numel()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = max(counts.total(), 1)
    totals = [f"{rule}: {count:,} ({count / total:.1%})" for rule, count in counts.items()]
    return "\n".join([*lines, "", "; ".join(totals)])
