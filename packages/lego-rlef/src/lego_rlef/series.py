"""Lists, arrays and tensors as checked floats. One NaN would spread to a whole batch when it is whitened."""

import math
from collections.abc import Iterable
from typing import SupportsFloat

Series = Iterable[SupportsFloat]


def finite(name: str, series: Series) -> list[float]:
    # Iterating over a tensor is a hundred times slower than over its list.
    numbers = list(map(float, series.tolist() if hasattr(series, "tolist") else series))
    if not all(map(math.isfinite, numbers)):
        at = next(at for at, number in enumerate(numbers) if not math.isfinite(number))
        raise ValueError(f"{name}[{at}] is {numbers[at]}; every one must be finite")
    return numbers


def paired(**two: Series) -> tuple[list[float], list[float]]:
    left, right = (finite(name, series) for name, series in two.items())
    if len(left) != len(right):
        raise ValueError(f"{' and '.join(two)} must be equally long, not {len(left)} and {len(right)}")
    return left, right
