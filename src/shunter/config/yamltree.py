"""YAML text to nodes.

The tree is built from the parser's events and not by `yaml.load`. So every value stays the text that
was typed, a repeated key is seen, and depth and aliases are bounded before they cost anything.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from shunter.config.nodes import MAX_DEPTH, Node, quoted, without_secrets
from shunter.errors import ConfigError

ALIAS_BUDGET = 8_000_000  # Characters that aliases may add, with each value counted as `_NODE_COST` more.
_NODE_COST = 16
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?")
_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")
_NO_BREAK_SPACE = re.compile("(?:^|[ :-])\xa0")
_CONDITION_LINE = re.compile(r"[\s-]*when:\s+(\S.*?)\s*")
_QUOTED_WHOLE = re.compile(r"""('([^']|'')*'|"([^"\\]|\\["\\])*")\s*(#.*)?""")
_CONDITION_TRAP = re.compile(r"""^["'!\[{*&%@`]|: |\s#""")


def decoded(data: bytes, name: str) -> str:
    """The file's text, whichever encoding and line ends it was saved with."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError("this is not UTF-8 text. Save the file as UTF-8.", f"{name}:{line}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(text: str, name: str) -> Node:
    """The one document in `text`. `name` is the file's, for errors."""
    builder = _Builder(text, name)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        raise builder.syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        problem = f"YAML does not allow the character U+{error.character:04X}. Remove it."
        raise ConfigError(problem, f"{name}:{line}") from None


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self._lines = _LINE_BREAK.split(text)
        self._events: Iterator[Any] = yaml.parse(text, yaml.CBaseLoader)
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # With the node's size and height.
        self._size = self._aliased = self._deepest = 0

    def document(self) -> Node:
        roots = (
            self._node(next(self._events), 0) for e in self._events if type(e) is yaml.DocumentStartEvent
        )
        filled = (root for root in roots if root.value is not None)
        root, second = next(filled, None), next(filled, None)
        if root is None:
            raise ConfigError(
                'the file is empty. "shunter init" writes one to start from.', f"{self._name}:1"
            )
        if second:
            raise second.error('a second YAML document starts here. Remove the "---" above it.')
        return root

    def _node(self, event: Any, depth: int) -> Node:
        where = f"{self._name}:{event.start_mark.line + 1}"
        if type(event) is yaml.AliasEvent:
            return self._alias(str(event.anchor), where, depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            problem = 'YAML reads a leading "!" as a tag. In a condition, write "not"; elsewhere, use quotes.'
            raise ConfigError(problem, where)
        size, deepest = self._size, self._deepest
        self._deepest = _within_depth(depth, where)
        self._size += _NODE_COST
        if type(event) is yaml.ScalarEvent:
            node = self._scalar(event, where)
        elif type(event) is yaml.SequenceStartEvent:
            node = Node(list(self._children(depth)), where)
        else:
            node = Node(self._mapping(depth), where)
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _alias(self, anchor: str, where: str, depth: int) -> Node:
        if anchor not in self._anchors:
            raise ConfigError(
                f'"*" starts an alias, but no anchor {quoted(anchor)} is complete above.', where
            )
        node, size, height = self._anchors[anchor]
        self._deepest = max(self._deepest, _within_depth(depth + height, where))
        self._size += size
        self._aliased += size
        if self._aliased > ALIAS_BUDGET:
            raise ConfigError("the aliases expand to too much. Use fewer, or nest them less.", where)
        return Node(node.value, where, node.style, node.typed, node.comment)

    def _scalar(self, event: Any, where: str) -> Node:
        text, style = event.value, event.style or ""
        self._size += len(text)
        node = Node(text if text or style else None, where, style)
        if not style and ('"' in text or "'" in text):
            end = event.end_mark
            rest = self._lines[end.line][end.column : end.column + 1000]
            node.comment = rest if rest.lstrip().startswith("#") else ""
        if "${" in text:
            node.value, node.typed = _VARIABLE.sub(lambda found: _variable(found, where), text), text
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=False):
            if not isinstance(key.value, str):
                raise key.error(f"a key must be text, not {key.shown}. Put the value in quotes.")
            if key.value in own:
                first = own[key.value].where.rpartition(":")[2]
                raise key.error(
                    f"duplicate key {key.shown}: it is already on line {first}. Keep one of them."
                )
            value.where = key.where
            own[key.value] = value
        merged: dict[str, Node] = {}
        if (merge := own.pop("<<", None)) is not None:
            for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise merge.error(f'"<<" merges mappings, not {source.shown}.')
                merged |= source.value
        return merged | own

    def syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        """The parser's complaint, put as a cure where the line shows a well-known slip."""
        number = min(error.problem_mark.line if error.problem_mark else 0, len(self._lines) - 1)
        opened = error.context_mark.line if error.context_mark else number
        if "scanning" in (error.context or "") and "\t" not in self._lines[number]:
            number = min(opened, number)
        line = self._lines[number][:2000]
        unbreakable = [n for n in range(number + 1) if _NO_BREAK_SPACE.search(self._lines[n])]
        condition = _CONDITION_LINE.fullmatch(line)
        if "\t" in line[: len(line) - len(line.lstrip("- \t"))]:
            cure = "Indent with spaces, not tabs."
        elif condition and _CONDITION_TRAP.search(condition[1]) and not _QUOTED_WHOLE.fullmatch(condition[1]):
            cure = quoting_cure(condition[1])
        elif unbreakable:
            cure = f"Line {unbreakable[-1] + 1} has a no-break space (U+00A0). Type a plain space."
        elif line.startswith("```"):
            cure = "Remove the lines of backticks: they are Markdown's."
        elif "nesting" in (error.problem or ""):
            cure = f"The file may be nested {MAX_DEPTH} deep."
        elif "flow" in (error.context or ""):
            cure = (
                f"Close the bracket opened on line {opened + 1}. Inside it, put single quotes around "
                "each condition and each ${VAR}."
            )
        else:
            cure = 'Check the indentation and the quotes, and that a space follows each key\'s ":".'
        return ConfigError(f"not valid YAML: {error.problem}. {cure}", f"{self._name}:{number + 1}")


def quoting_cure(condition: str) -> str:
    escaped = without_secrets(condition).replace("'", "''")
    return f"Put the whole condition in single quotes:\n    when: '{escaped}'"


def _within_depth(depth: int, where: str) -> int:
    if depth > MAX_DEPTH:
        raise ConfigError(f"the file is nested more than {MAX_DEPTH} deep.", where)
    return depth


def _variable(found: re.Match[str], where: str) -> str:
    if found[0] == "$${":
        return "${"
    if not found[1]:
        raise ConfigError(
            'write a variable as ${NAME}, with no default. For a plain "${", write "$${".', where
        )
    if not (value := os.environ.get(found[1], "")).strip():
        state = "empty" if found[1] in os.environ else "not set"
        raise ConfigError(f"the environment variable {found[1]} is {state}. Give it a value.", where)
    return value
