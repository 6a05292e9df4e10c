"""Parse YAML without its surprises: repeated keys are refused, and numbers stay as they were typed."""

from __future__ import annotations

import re
from typing import Any

import yaml

from whale.errors import InputError

MAX_CHARACTERS = 2**18
MAX_VALUES = 50_000  # with every alias written out
MAX_DEPTH = 32

# Text copied from a web page or a word processor has no-break spaces, curly quotes and invisible marks.
_TYPESET = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d", "  ''\"\"", "\u200b\ufeff")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Count an alias as all that it stands for: a few lines of them can stand for billions of values."""
        event, before = self.peek_event(), self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _refusal(f"it is nested over the limit of {MAX_DEPTH} levels. Check the brackets", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            self._sizes[node] = self._values - before
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise _refusal(f"the alias *{event.anchor} is inside its own anchor. Remove it", event)
        if self._values > MAX_VALUES:
            problem = f"it is over the limit of {MAX_VALUES:,} values, counting aliases. Give equal nodes a count"
            raise _refusal(problem, event)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (KeyError, TypeError, AttributeError):
            raise _refusal("the value does not suit its tag. Remove the tag", node) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked while composing, before `<<` merges in keys that may rightly be overridden.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated. Keep one, or start a new list entry with '- '"
                    raise _refusal(problem, key)
                seen.add(key.value)
        return node


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def _as_typed(loader: Any, node: Any) -> str:
    return loader.construct_scalar(node)


# YAML 1.1 reads 010 as 8 and 1:30 as 90, so the reader of each field converts the text instead.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_typed)


def parse_yaml(text: str, where: str) -> object:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{where} is too large: the limit is {MAX_CHARACTERS:,} characters. Give equal nodes a count.")
    text = text.translate(_TYPESET)
    # YAML refuses a tab even where it cannot be indentation.
    text = re.sub(r"(?m)(?<=\S)[ \t]*\t[ \t]*|^[ \t]+$", " ", text)
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Check the colons and the indentation, which takes spaces and no tabs." if error.context else ""
        raise InputError(f"{where}{line}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(f"{where} is not YAML. Check the path, or save the file as plain text.") from None
    if not documents:
        raise InputError(f"{where} is empty. Check the path, or write the file again.")
    if len(documents) > 1:
        raise InputError(f"{where} holds {len(documents)} documents. Remove the '---' lines between them.")
    return documents[0]
