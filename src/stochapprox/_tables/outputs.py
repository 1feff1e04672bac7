"""Which of a model's outputs each row is."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox._tables.cells import refuse, standard_name
from stochapprox._tables.labels import Label, as_read, coded


def output_codes(
    column: pd.Series, names: Sequence[Label], needed: Array, numbered: bool = True
) -> Array:
    """Each row's position among the names, or −1 in a row that has none and is not `needed`.

    If they are `numbered`, outputs that are named in words also go by 1, 2 and so on, as DVID does.
    CMT numbers compartments, so there they do not.
    """
    places = {_key(name): place for place, name in enumerate(names)}
    if len(places) < len(names):
        raise ValueError(f"the outputs {list(names)} must differ in more than their spelling")
    in_words = all(isinstance(key, str) for key in places)
    if numbered and in_words and standard_name(column.name) != "CMT":
        places |= {place + 1: place for place in range(len(names))}
    codes, labels = coded(column)
    found = np.array([*(places.get(_key(each), -1) for each in labels), -1])[codes]
    refuse(
        needed & (found < 0),
        column,
        f"but the outputs are {list(names)}: name them as that column does, or drop those rows",
    )
    return found


def _key(name: Label) -> Label:
    read = as_read(name)
    return read.upper() if isinstance(read, str) else read
