"""Parse YAML without its surprises: repeated keys are refused, and numbers stay as they were typed."""

from __future__ import annotations

import re
from typing import Any

import yaml

from whale.errors import InputError


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked while composing, before `<<` merges in keys that may rightly be overridden.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated. Keep one, or start a new list entry with '- '"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


# YAML 1.1 reads 010 as 8 and 1:30 as 90, so the reader of each field converts the text instead.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse_yaml(text: str, where: str) -> object:
    # Text copied from a web page is often indented with no-break spaces.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    # YAML refuses a tab even where it cannot be indentation.
    text = re.sub(r"(?m)(?<=\S)[ \t]*\t[ \t]*|^[ \t]+$", " ", text)
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Check the colons and the indentation, which takes spaces and no tabs." if error.context else ""
        raise InputError(f"{where}{line}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{where} is not YAML. Check the path, or save the file as plain text.") from None
    if not documents:
        raise InputError(f"{where} is empty. Check the path, or write the file again.")
    if len(documents) > 1:
        raise InputError(f"{where} holds {len(documents)} documents. Remove the '---' lines between them.")
    return documents[0]
