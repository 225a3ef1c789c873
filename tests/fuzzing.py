"""Seeded damage to JSON values and to bytes."""

import copy
import functools
import operator
import os

from hypothesis import settings
from hypothesis import strategies as st

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "re:(", "*", "fp4", "\0", "\ud83d", "{{", "assistant"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def seeded(examples):
    """MXFP4_TEST_EFFORT multiplies the number of examples, for a longer search."""
    count = examples * int(os.environ.get("MXFP4_TEST_EFFORT", 1))
    return settings(derandomize=True, max_examples=count, deadline=None, database=None)


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


@st.composite
def damaged(draw, value):
    """`value` with one of its parts replaced or left out."""
    root = [copy.deepcopy(value)]
    *parents, key = draw(st.sampled_from(list(_places(root))[1:]))
    parent = functools.reduce(operator.getitem, parents, root)
    if parents and draw(st.integers(0, 4)) == 0:
        del parent[key]
    else:
        parent[key] = draw(JSON)
    return root[0]


@st.composite
def garbled(draw, content):
    """`content` with a run of its bytes replaced, or cut short."""
    start = draw(st.integers(0, len(content)))
    stop = draw(st.integers(start, start + 8) | st.just(len(content)))
    return content[:start] + draw(st.binary(max_size=4)) + content[stop:]
