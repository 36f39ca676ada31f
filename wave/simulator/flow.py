"""Orders a function's blocks so that lanes which part ways meet again as early as they can."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Edges = Mapping[str, Sequence[str]]


class Loop(NamedTuple):
    blocks: frozenset[str]
    body: list[str | Loop]


def nested_order(successors: Edges, start: str) -> list[str | Loop]:
    """Each block comes after all that lead to it, but for the edges that close a loop."""
    return _order(successors, frozenset(successors), start)


def innermost_loops(
    order: Sequence[str | Loop], around: frozenset[str]
) -> Iterator[tuple[str, frozenset[str]]]:
    """Each block, with the blocks of the smallest loop that it is in."""
    for item in order:
        if isinstance(item, Loop):
            yield from innermost_loops(item.body, item.blocks)
        else:
            yield item, around


def _order(successors: Edges, blocks: frozenset[str], head: str) -> list[str | Loop]:
    """Kosaraju's strongly connected components, with the edges back to the head cut."""
    forward = {block: [to for to in successors[block] if to in blocks and to != head] for block in blocks}
    reached = _postorder(forward, head, set())
    backward: dict[str, list[str]] = {block: [] for block in reached}
    for block in reached:
        for to in forward[block]:
            backward[to].append(block)
    order: list[str | Loop] = []
    placed: set[str] = set()
    for block in reversed(reached):
        if block not in placed:
            component = frozenset(_postorder(backward, block, placed))
            is_loop = len(component) > 1 or block in forward[block]
            order.append(Loop(component, _order(successors, component, block)) if is_loop else block)
    return order


def _postorder(edges: Edges, start: str, seen: set[str]) -> list[str]:
    """Without recursion, since an unrolled kernel can have thousands of blocks in a row."""
    seen.add(start)
    stack, finished = [(start, iter(edges[start]))], []
    while stack:
        following = next((to for to in stack[-1][1] if to not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(edges[following])))
    return finished
