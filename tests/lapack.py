"""What a function asks of LAPACK."""

import math
import re

import jax


def largest_batch(function, *arguments):
    """The most matrices in any one LAPACK call of the lowered function."""
    text = jax.jit(function).lower(*arguments).as_text()
    shapes = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf\d+>", text)
    return max(math.prod(map(int, shape.split("x")[:-2])) for shape in shapes)
