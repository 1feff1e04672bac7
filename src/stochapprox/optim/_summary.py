"""A table of which rule each parameter gets."""

import re
from collections import Counter, defaultdict

from stochapprox.optim._rules.choice import is_hidden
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


_LONGEST_PLAIN_TABLE = 24  # rows
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")

Row = list[str]


def of_groups(groups: list[Group]) -> str:
    """Settings that a group leaves to the optimizer show as "default"."""
    rows: list[Row] = []
    counts: Counter[str] = Counter()
    frozen = 0
    for index, group in enumerate(groups):
        params = group["params"]
        names = param_names(group) or [f"{index}.{position}" for position in range(len(params))]
        decay = group.get("weight_decay", "default")
        rule_of = rules(group, read_structure(_LEFT_OPEN | group))
        for name, param in zip(names, params, strict=True):
            if param not in rule_of:
                rows.append([name, "not known yet", "", str(decay)])
            elif not param.requires_grad:
                frozen += param.numel()
            else:
                rule, detail = rule_of[param].describe()
                if rule.startswith("mode ") and "mode" not in group:
                    rule = "default mode"
                own_decay = str(decay or 0.0)
                if decay is None and is_hidden(rule_of[param]):  # AutoBCOS's
                    own_decay = "automatic"
                shape = " × ".join(map(str, param.shape))
                rows.append([name, shape, f"{rule} ({detail})" if detail else rule, own_decay])
                counts[rule] += param.numel()
    rows = _folded(rows) if len(rows) > _LONGEST_PLAIN_TABLE else rows
    rows.insert(0, ["parameter", "shape", "rule", "weight decay"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = max(counts.total(), 1)
    totals = [f"{rule}: {count:,} ({count / total:.1%})" for rule, count in counts.items()]
    totals += [f"frozen, and not counted: {frozen:,}"] if frozen else []
    return "\n".join([*lines, "", "; ".join(totals)])


def _folded(rows: list[Row]) -> list[Row]:
    """One row for the parameters that differ only in the numbers of their layers, and in shape."""
    alike = defaultdict(list)
    for name, shape, *treatment in rows:
        alike[_LAYER_NUMBER.sub("*", name), *treatment].append((name, shape))
    folded = []
    for (pattern, *treatment), members in alike.items():
        (name, shape), *others = members
        shape = shape if all(other == shape for _, other in others) else "various"
        folded.append([f"{pattern} ({len(members)})" if others else name, shape, *treatment])
    return folded
