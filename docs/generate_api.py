"""Write api.md and the pages in api/, for the names in api/promised.toml. Run it as `./run docs/generate_api.py`."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

DOCS = Path(__file__).parent
INTRODUCTION = """# API reference

These pages list every name that Stepstone promises. A release that withdraws one gives an upgrade step in the
[changelog](../CHANGELOG.md). Any other module, method or field may change without notice, and so may a type
that appears only in a signature. The pages are generated from the source."""

# These hide the private names in the source of a field's default.
_PLAINER_DEFAULTS = {r", metadata=\{.*\}": "", r"Unstated\((.*)\)": r"\1", "_NO_HOOKS": "Hooks()"}


@dataclasses.dataclass(frozen=True)
class Promise:
    """One name of promised.toml, which explains these fields."""

    name: str
    module: str
    members: Sequence[str] = ()
    internal_fields: Sequence[str] = ()
    made_by_stepstone: bool = False
    also_in: str | None = None
    text: str | None = None

    @property
    def value(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    @property
    def is_class(self) -> bool:
        return not self.text and isinstance(self.value, type)

    @property
    def fields(self) -> list[str]:
        names = getattr(self.value, "__dataclass_fields__", None) or getattr(self.value, "_fields", ())
        return [name for name in names if name not in self.internal_fields and not name.startswith("_")]

    @property
    def heading(self) -> str:
        """A class, a constant and a function may differ only in case, so each kind has an anchor of its own."""
        return f"class {self.name}" if self.is_class else f"constant {self.name}" if self.text else self.name


class Page(NamedTuple):
    file: str
    title: str
    module: str
    promises: list[Promise]


def pages() -> list[Page]:
    found = []
    for stem, table in tomllib.loads((DOCS / "api/promised.toml").read_text()).items():
        promises = [Promise(name, **{"module": table["module"]} | about) for name, about in table["names"].items()]
        found.append(Page(f"api/{stem}.md", table["title"], table["module"], promises))
    return found


def reference() -> dict[str, str]:
    """Return the text of each file, by its path in docs/."""
    rows = [f"| [{page.title}]({page.file}) | {_links(page, page.file)} |" for page in pages()]
    index = "\n".join([INTRODUCTION, "", "| Page | Names |", "|---|---|", *rows, ""])
    return {"api.md": index} | {page.file: "\n\n".join(_page(page)) + "\n" for page in pages()}


def _links(page: Page, file: str = "") -> str:
    return " · ".join(f"[{each.name}]({file}#{each.heading.lower().replace(' ', '-')})" for each in page.promises)


def _page(page: Page) -> Iterator[str]:
    yield f"# {page.title}"
    yield f"This is part of the [API reference](../api.md). Import from `{page.module}`, unless an entry names another."
    yield _links(page)
    for promise in page.promises:
        yield f"## {promise.heading}"
        if promise.text:
            yield promise.text
        else:
            yield from _class(promise) if promise.is_class else _function(inspect.unwrap(promise.value))
        if promise.module != page.module:
            yield f"Import it from `{promise.module}`."
        if promise.also_in:
            yield f"It can also be imported from `{promise.also_in}`."


def _function(function: Any) -> list[str]:
    _, node = _parse(function)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    signature = f"{node.name}({_arguments(node, function)}){returns}"
    return [_code(textwrap.wrap(signature, 110, subsequent_indent="    ", break_on_hyphens=False)), _prose(function)]


def _class(promise: Promise) -> Iterator[str]:
    cls = promise.value
    promised = {each.name for page in pages() for each in page.promises}
    bases = [base for base in cls.__bases__ if base.__name__ in promised or not _is_ours(base)]
    hidden = ["object", "Generic", *["tuple"] * promise.made_by_stepstone]
    names = ", ".join(base.__name__ for base in bases if base.__name__ not in hidden)
    # The fields of a base that has no entry of its own are shown here.
    owners = [*(base for base in cls.__bases__ if base not in bases), cls]
    fields = [line for owner in owners for line in _field_lines(owner, promise.fields)]
    yield _code([f"class {cls.__name__}" + (f"({names})" if names else "") + (":" if fields else ""), *fields])
    yield _prose(cls)
    if methods := [_member(cls, name) for name in promise.members if hasattr(cls, name)]:
        yield "\n".join(methods)


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("executor", "infra", "steps")


def _code(lines: list[str]) -> str:
    return "\n".join(["```python", *lines, "```"])


def _parse(value: Any) -> tuple[list[str], Any]:
    source = textwrap.dedent(inspect.getsource(value))
    return source.splitlines(), ast.parse(source).body[0]


def _field_lines(cls: type, names: list[str]) -> Iterator[str]:
    """Yield the source of each of these fields that the class itself declares, with the comments above it."""
    lines, node = _parse(cls)
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and ast.unparse(field.target) in names:
            first = field.lineno - 1
            while lines[first - 1].strip().startswith("#"):
                first -= 1
            for line in lines[first : field.end_lineno]:
                for private, plain in _PLAINER_DEFAULTS.items():
                    line = re.sub(private, plain, line)
                yield line


def _member(cls: type, name: str) -> str:
    member = getattr(cls, name)
    function = member.fget if isinstance(member, property) else member
    if not callable(function):  # The class's docstring describes a constant.
        return f"- `{name}`"
    if function is member:
        name += f"({re.sub(r'^(self|cls)(, )?', '', _arguments(_parse(function)[1], function))})"
    return f"- `{name}`" + (f": {' '.join(function.__doc__.split())}" if function.__doc__ else "")


def _arguments(node: ast.FunctionDef, function: Any) -> str:
    """Spell the arguments, with the value of each default that the source gives by a constant's name."""

    def by_value(default: ast.expr | None) -> ast.expr | None:
        is_named = isinstance(default, ast.Name | ast.Subscript)
        return ast.Constant(eval(ast.unparse(default), function.__globals__)) if is_named else default

    node.args.defaults = list(map(by_value, node.args.defaults))
    node.args.kw_defaults = list(map(by_value, node.args.kw_defaults))
    return ast.unparse(node.args)


def _prose(value: Any) -> str:
    """Return the docstring, with its sections of attributes and arguments as Markdown lists."""
    if not (text := ast.get_docstring(_parse(value)[1])):
        raise ValueError(f"{value.__name__} is public, so it needs a docstring")
    text = re.sub(r"^(Attributes|Args):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


if __name__ == "__main__":
    for file, text in reference().items():
        (DOCS / file).write_text(text)
