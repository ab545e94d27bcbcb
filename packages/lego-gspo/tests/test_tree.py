import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lego_gspo import TreeAttention, pack_tree


def forest(seed, longest):
    """Rows that continue prefixes of one another, over so few tokens that they also collide by chance."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(3, size=2)]
    for _ in range(8):
        parent = rows[rng.integers(len(rows))]
        rows.append(np.append(parent[: rng.integers(len(parent) + 1)], rng.integers(3, size=rng.integers(2, longest))))
    masks = [(rng.random(len(row)) < 0.5) & (np.arange(len(row)) > 0) for row in rows]
    masks[0][-1] = True
    return rows, masks


def path(tree, index):
    indices = []
    while index >= 0:
        indices.append(index)
        index = int(tree.parents[index])
    return indices[::-1]


@pytest.mark.parametrize("seed", range(40))
def test_each_trained_token_has_its_rows_context_and_each_prefix_stands_once(seed):
    rows, masks = forest(seed, longest=6)
    routes = [np.random.default_rng(seed + n).random((len(row) - 1, 1, 1)) < 0.1 for n, row in enumerate(rows)]
    tree = pack_tree(rows, masks, [r.astype(np.uint8) for r in routes])
    expected = [
        (tuple(row[:t]), tuple(r[:t, 0, 0]), row[t])
        for row, mask, r in zip(rows, masks, routes, strict=True)
        for t in np.flatnonzero(mask)
    ]
    paths = [path(tree, source) for source in tree.sources.tolist()]
    assert expected == [
        (tuple(tree.tokens[p].tolist()), tuple(tree.routes[p, 0, 0].tolist()), target)
        for p, target in zip(paths, tree.targets.tolist(), strict=True)
    ]
    assert len(tree.tokens) == len({(c[:n], r[:n]) for c, r, _ in expected for n in range(1, len(c) + 1)})
    for index in range(len(tree.tokens)):
        assert path(tree, index) == [j for j in range(index + 1) if index < tree.ends[j]]
        assert tree.positions[index] == len(path(tree, index)) - 1


@pytest.mark.parametrize(("seed", "longest", "window"), [(0, 6, None), (1, 200, None), (2, 200, 50), (3, 1500, None)])
def test_tree_attention_equals_causal_attention_on_each_row(seed, longest, window):
    rows, masks = forest(seed, longest)
    tree = pack_tree(rows, masks)
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(tree.tokens), 4).double().requires_grad_() for heads in (4, 2, 2)]
    ours = TreeAttention(tree)(*inputs, 0.3, window)
    for leaf in (tree.ends == torch.arange(len(tree.ends)) + 1).nonzero()[:, 0].tolist():
        row = path(tree, leaf)
        visible = torch.ones(len(row), len(row), dtype=torch.bool).tril().triu(1 - (window or len(row)))
        theirs = scaled_dot_product_attention(*(t[:, :, row] for t in inputs), visible, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(ours[:, :, row], theirs)
    torch.testing.assert_close(*(torch.autograd.grad((x**2).sum(), inputs) for x in (ours[:, :, row], theirs)))


@pytest.mark.parametrize(
    ("mask", "routes", "message"),
    [
        ([1, 1, 1], None, "no context"),
        ([0, 0, 0], None, "at least one token"),
        ([0, 1], None, "its own length"),
        ([0, 1, 1], [np.zeros((1, 2, 2))], "routes must cover"),
    ],
)
def test_rows_that_cannot_be_trained_are_refused(mask, routes, message):
    with pytest.raises(ValueError, match=message):
        pack_tree([[5, 6, 7]], [mask], routes)
