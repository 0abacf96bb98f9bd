"""Reading and writing rooted trees as Newick text, without recursion."""

import re
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field, replace
from math import isnan, nan
from typing import NoReturn

from conegauss.errors import InputError

_BARE = r"[^\s()\[\]':;,]+"
_LENGTH = re.compile(r"[+-]?(\d++\.?\d*|\.\d+)([eE][+-]?\d+)?|NA|NaN|nan")
# A node of plain text: the parentheses that open before it, its name, its length and the mark after it.
_PLAIN_NODE = re.compile(r"(\(*)([^(),:;]*)(?::([^(),:;]+))?([,);])")
_SPECIAL = re.compile(r"[\s\[\]'\ufeff]")
_TOKEN = re.compile(
    rf"\s+|\[[^\]]*\]|(?P<punctuation>[():;,])|'(?P<quoted>(?:[^']|'')*+)'"
    rf"|(?P<bare>{_BARE}(?: +{_BARE})*+)|(?P<invalid>.)"
)


@dataclass(frozen=True)
class Topology:
    """Nodes in preorder: node 0 is the root, whose parent is −1. An inner node's name may be empty.

    `quoted_names` were written in quotes, so their underscores are literal. `lengths` are those of the edge above each
    node, NaN where the text gives none.
    """

    parents: tuple[int, ...]
    names: tuple[str, ...]
    quoted_names: frozenset[str] = field(default=frozenset(), compare=False)
    lengths: tuple[float, ...] = field(default=(), compare=False)

    @property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for node, parent in enumerate(self.parents[1:], 1):
            children[parent].append(node)
        return children

    @property
    def leaves(self) -> tuple[str, ...]:
        inner_nodes = set(self.parents)
        return tuple(name for node, name in enumerate(self.names) if node not in inner_nodes)

    def resolve_underscores(self, labels: Set[str]) -> Topology:
        """Return the tree with spaces for the underscores of each unquoted name that matches a label only that way."""
        exact_names, unmatched_labels = labels | self.quoted_names, labels - set(self.leaves)
        names = (
            spaced if name not in exact_names and (spaced := name.replace("_", " ")) in unmatched_labels else name
            for name in self.names
        )
        return replace(self, names=tuple(names))


def parse_newick(text: str) -> Topology:
    """Comments are ignored. A chain of single children becomes one edge."""
    tree = _parse_plain_text(text.strip()) or _parse_tokens(text)
    # Some programs write NaN on the root, which has no edge.
    tree = replace(tree, lengths=(0.0, *tree.lengths[1:])) if isnan(tree.lengths[0]) else tree
    return _merge_single_children(tree) if 1 in Counter(tree.parents[1:]).values() else tree


def _parse_plain_text(text: str) -> Topology | None:
    """Return the tree of valid text without spaces, quotes or comments, one node at a time; None for any other text."""
    if _SPECIAL.search(text) or not text.endswith(";") or text.count(";") > 1:
        return None
    fields = _PLAIN_NODE.split(text)
    if any(fields[::5]) or not all(map(_LENGTH.fullmatch, filter(None, fields[3::5]))) or "NA" in fields[3::5]:
        return None
    parents: list[int] = []
    names: list[str] = []
    lengths: list[float] = []
    parent, is_closed = -1, False
    for opened, name, length, mark in zip(fields[1::5], fields[2::5], fields[3::5], fields[4::5], strict=True):
        if opened if is_closed else not name:
            return None
        if is_closed:
            names[parent], lengths[parent], parent = name, float(length or nan), parents[parent]
        else:
            for _ in opened:
                parents.append(parent)
                names.append("")
                lengths.append(nan)
                parent = len(parents) - 1
            parents.append(parent)
            names.append(name)
            lengths.append(float(length or nan))
        if (parent < 0) != (mark == ";"):
            return None
        is_closed = mark == ")"
    return Topology(tuple(parents), tuple(names), frozenset(), tuple(lengths))


def _parse_tokens(text: str) -> Topology:
    def raise_syntax_error(cause: str, position: int) -> NoReturn:
        near = text[max(0, position - 15) : position + 15]
        raise InputError(f"malformed Newick tree: {cause} at character {position + 1}, near {near!r}")

    parents, names, quoted_names, lengths = [-1], [""], set(), dict[int, float]()
    # The last part of the current node: nothing, its "children", "name", "colon", "length" or the "end".
    node, state = 0, "nothing"
    for token in _TOKEN.finditer(text.replace("\ufeff", " ")):
        if token[0].upper() == "[&U]":
            raise InputError("the Newick tree is marked [&U], unrooted, but the model needs a root; root it first")
        if token.lastgroup is None:
            continue
        value, position = token[token.lastgroup], token.start()
        if token.lastgroup == "invalid":
            raise_syntax_error(f"unmatched {value!r}", position)
        if state == "end":
            raise_syntax_error("text after the closing ';'", position)
        if state == "colon":
            if not _LENGTH.fullmatch(value):
                raise_syntax_error(f"the edge length {value!r} is not a number", position)
            lengths[node], state = nan if value == "NA" else float(value), "length"
        elif token.lastgroup != "punctuation":
            if state not in ("nothing", "children"):
                raise_syntax_error(f"a ',' is missing before {value!r}", position)
            names[node], state = value.replace("''", "'"), "name"
            if token.lastgroup == "quoted":
                quoted_names.add(names[node])
        elif value == "(":
            if state != "nothing":
                raise_syntax_error("a ',' is missing before '('", position)
            parents.append(node)
            names.append("")
            node = len(names) - 1
        elif state == "nothing":
            raise_syntax_error("a leaf has no name", position)
        elif value == ":":
            if state == "length":
                raise_syntax_error("an edge has two lengths", position)
            state = "colon"
        elif value == ";":
            if node:
                raise_syntax_error("a '(' is never closed", position)
            state = "end"
        elif not node:
            raise_syntax_error(f"{value!r} has no matching '('", position)
        elif value == ",":
            parents.append(parents[node])
            names.append("")
            node, state = len(names) - 1, "nothing"
        else:
            node, state = parents[node], "children"
    if node or state in ("nothing", "colon"):
        raise_syntax_error("a '(' is never closed" if node else "the text ends too soon", len(text))
    edge_lengths = tuple(lengths.get(node, nan) for node in range(len(parents)))
    return Topology(tuple(parents), tuple(names), frozenset(quoted_names), edge_lengths)


def _merge_single_children(tree: Topology) -> Topology:
    parents: list[int] = []
    names: list[str] = []
    lengths: list[float] = []
    new_index, merged_lengths = {-1: -1}, list(tree.lengths)
    for node, children in enumerate(tree.children):
        new_index[node] = new_index[tree.parents[node]]
        if len(children) == 1:
            merged_lengths[children[0]] += merged_lengths[node]
        else:
            lengths.append(merged_lengths[node])
            parents.append(new_index[node])
            names.append(tree.names[node])
            new_index[node] = len(names) - 1
    return replace(tree, parents=tuple(parents), names=tuple(names), lengths=tuple(lengths))


def format_newick(tree: Topology, lengths: list[float]) -> str:
    def format_node(node: int) -> str:
        name = tree.names[node]
        if "_" in name or (name and not re.fullmatch(_BARE, name)):
            name = "'" + name.replace("'", "''") + "'"
        return f"{name}:{lengths[node]!r}"

    children, pieces = tree.children, []
    pending: list[int | str] = [";", 0]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            pieces.append(item)
        elif children[item]:
            pending.append(")" + format_node(item))
            for child in reversed(children[item]):
                pending += [child, ","]
            pending[-1] = "("
        else:
            pieces.append(format_node(item))
    return "".join(pieces)
