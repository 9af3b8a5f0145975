"""Load a recipe, its parent file and the overrides into a flat list of keys."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from infra import InputError
from infra.text import read_text
from infra.typed_json import too_deep
from steps.recipes.known_keys import HONOURED, UNSUPPORTED
from steps.recipes.yaml_checks import check_number, checked_yaml

OVERRIDE = re.compile(r"\+{0,2}(\w[\w.-]*)=(.*)", re.DOTALL)
MAX_VALUES = 1_000_000  # In one file, with its aliases expanded.
DROPS_NOTHING = "the recipe has no such key to drop"
_SECTIONS = ("system", "model", "data")
_LAUNCHER = ("experiment", "action", "hydra")
_PLACEHOLDER = re.compile(r"<.*>|\?\?\??|x{3,}")
_DECODER_PROGRAM = re.compile(r"(pre)?train_(gpt|aquila|llama|mixtral|deepseek_v3)\.py")


Status = Literal["honoured", "no effect", "missing", "refused", "unknown"]


@dataclass
class Key:
    """One key of a recipe, and what Stepstone does with it."""

    key: str
    value: Any
    status: Status = "unknown"  # `Settings` sets the real status.
    note: str = ""

    @property
    def name(self) -> str:
        return _leaf(self.key)


def load(file: str, overrides: Sequence[str]) -> tuple[str, list[Key]]:
    """Return the recipe's name and its keys. An override replaces every key of its name, in any section."""
    try:
        return _load(file, dict(map(_parse_override, overrides)))
    except RecursionError:  # Aliases, references and overrides can nest too.
        raise InputError(f"{file}: {too_deep()}") from None


def _load(file: str, given: dict[str, Any]) -> tuple[str, list[Key]]:
    name, tree = _compose(file, given)
    used = set(re.findall(r"\$\{(?:oc\.select:)?([\w.]+)", str(tree)))
    extra: dict[str, Any] = {}
    try:
        for key, value in given.items():
            _override(tree, extra, key, value, is_used=key in used)
        config = OmegaConf.create(tree)
        for key in given.keys() & used:
            OmegaConf.update(config, key, given[key])
        config.overrides = extra
    except OmegaConfBaseException as error:
        raise InputError(f"{file}: {error.full_key}: {str(error).splitlines()[0]}; fix that value") from None
    keys = [key for section in tree for key in _flatten(config, section, section)]
    keys += [each for key in extra for each in _flatten(config.overrides, key, key)]
    for each in keys:
        if each.key in extra and each.value is None:
            each.note = DROPS_NOTHING
    for each in keys:
        if each.key.partition(".")[0] in _LAUNCHER:
            each.status, each.note = "no effect", "for FlagScale's launcher, and for keys that refer to it"
            each.value = "(hidden)" if ".envs." in each.key else each.value
            if _is_misplaced(each, used):
                raise InputError(
                    f"{file}: {each.key} is a key of Megatron's, and has no effect there since nothing refers to it; "
                    "move it to system, model or data"
                )
        elif parent := next(filter(_is_argument, each.key.split(".")[:-1]), None):
            raise InputError(
                f"{file}: {parent} takes a value, and has the key {each.name} indented under it; "
                "give it its value, and indent the two alike"
            )
        if each.key.endswith("task.entrypoint") and not _trains_decoders(each.value):
            each.status, each.note = "refused", f"{each.value} is not the program that trains GPT-style transformers"
        each.key = each.key.removeprefix("train.")
    if not any(each.name == "entrypoint" for each in keys):
        keys += _refusals_of_parent(file)
    return name, keys


def _is_argument(name: str) -> bool:
    """Whether this is one of Megatron's keys that bear on the result. FlagScale also names a section `optimizer`."""
    return name != "optimizer" and (_leaf(name) in HONOURED or _leaf(name) in UNSUPPORTED)


def _is_misplaced(key: Key, references: set[str]) -> bool:
    """Whether a key in the launcher's sections is meant for Megatron, and does not reach it."""
    # FlagScale's own files have a seed and an empty load even if unused, and its tuner lists values to try.
    if key.key == "experiment.seed" or key.value in (None, "None") or ".auto_tuner." in key.key:
        return False
    return _is_argument(key.name) and not any(f".{each.strip('.')}." in f".{key.key}." for each in references)


def _trains_decoders(program: object) -> bool:
    return bool(_DECODER_PROGRAM.fullmatch(os.path.basename(str(program))))


def _refusals_of_parent(file: str) -> list[Key]:
    """In FlagScale's layout, only `train.yaml` says which model the files in the folder `train` beside it are for."""
    folder = os.path.dirname(os.path.abspath(file))
    if os.path.basename(folder) == "train":
        with contextlib.suppress(InputError, KeyError, TypeError):  # A parent that names no program refuses nothing.
            program = _read(f"{folder}.yaml")["experiment"]["task"]["entrypoint"]
            if not _trains_decoders(program):
                note = f"{folder}.yaml runs this recipe with {program}, which does not train GPT-style transformers"
                return [
                    Key("experiment.task.entrypoint", program, "refused", f"{note}; if that is wrong, move the recipe")
                ]
    return []


def _override(tree: dict[str, Any], extra: dict[str, Any], key: str, value: Any, *, is_used: bool) -> None:
    """Override a key in `tree` itself, so that references to it follow. A key that the file lacks goes to `extra`."""
    if key.partition(".")[0] in _LAUNCHER:
        if not is_used:
            raise InputError(f"nothing in the recipe refers to {key}, so overriding it would do nothing; drop it")
        return
    sections, places = [tree], []
    for section in sections:
        places += [(section, name) for name in section if _leaf(str(name)) == _leaf(key)]
        sections += [inner for name, inner in section.items() if isinstance(inner, dict) and name not in _LAUNCHER]
    if "." in key:  # In `optimizer.optimizer`, the last part is a key, although a section has its name too.
        places = [
            (section, name)
            for section, name in places
            if not (isinstance(section[name], dict) and key.endswith(f"{name}.{name}"))
        ]
    if isinstance(value, dict) or any(isinstance(section[name], dict) for section, name in places):
        raise InputError(f"an override sets one key, and {key} is a section; write {key}.NAME=VALUE")
    for section, name in places:
        section[name] = value
    if not places and not is_used:
        extra[key] = value


def _compose(file: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Merge a file with its defaults as Hydra would: `defaults: [train: NAME]` puts train/NAME.yaml under `train`."""
    own, name = _read(file), _stem(file)
    if "defaults" not in own:
        return name, own
    defaults, layers = own.pop("defaults"), []
    if not isinstance(defaults, list):
        raise InputError(f"{file}: defaults must be a list, such as [_self_, train: 3b], not {defaults!r}")
    for item in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if item == "_self_":
            layers.append(own)
        elif isinstance(item, dict) and list(item) == ["train"]:
            name = str(given.pop("train", item["train"])).removesuffix(".yaml")
            layers.append({"train": _read(os.path.join(os.path.dirname(file), "train", f"{name}.yaml"))})
        else:
            raise InputError(f"{file}: defaults may hold _self_ and train: NAME, not {item!r}; merge that in by hand")
    return name, OmegaConf.to_container(OmegaConf.merge(*layers))  # type: ignore[return-value]


def _read(file: str) -> dict[str, Any]:
    # FlagScale writes a placeholder as ${name:??}, and one with a default as ${name:value}.
    text = re.sub(r"\$\{(\w+):\?+\}", r"${\1}", read_text(file))
    text = re.sub(r"\$\{(\w+):([\w./-]+)\}", r"${oc.select:\1,\2}", text)
    text = re.sub(r"\$\{(\w+):([^{}]*)\}", r"${oc.select:\1,'\2'}", text)
    try:
        loaded = OmegaConf.load(io.StringIO(checked_yaml(text)), max_yaml_expanded_nodes=MAX_VALUES)
        tree: Any = OmegaConf.to_container(loaded)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and so may meet its own limit first.
            raise InputError(f"{file}: {too_deep()}") from None
        if "expan" in str(error.problem):  # OmegaConf's own advice is about options that a user cannot reach here.
            raise InputError(
                f"{file} is past the limit of {MAX_VALUES:,} values, or its aliases make it 100 times as long; "
                "shorten it"
            ) from None
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{file}, line {line}: {error.problem}{begun}; fix the YAML") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{file} is not a recipe: {str(error).splitlines()[0]}") from None
    if not isinstance(tree, dict) or not tree.keys() & {*_SECTIONS, "defaults", "train"}:
        raise InputError(
            f"{file} is not a recipe, since it has none of the sections {', '.join(_SECTIONS)} or defaults"
        )
    return tree


def _parse_override(text: str) -> tuple[str, Any]:
    if not (match := OVERRIDE.fullmatch(text)):
        raise InputError(f"an override looks like model.num_layers=2, not {text!r}")
    key, value = match.groups()
    if key.endswith(("path", "load", "checkpoint")) and value not in ("null", "") and not value.startswith("["):
        return key, value  # A path is text, whatever YAML would make of it.
    check_number(value.strip(), key)
    try:
        return key, OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))["value"]  # type: ignore
    except (yaml.YAMLError, OmegaConfBaseException):
        raise InputError(f"the value in {text!r} is not valid YAML; put it in quotes") from None


def _flatten(parent: DictConfig, name: Any, path: str) -> Iterator[Key]:
    try:
        value = parent[name]
        if isinstance(value, DictConfig):
            for inner in value:
                yield from _flatten(value, inner, f"{path}.{inner!s}")
            return
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
    except OmegaConfBaseException:
        value = OmegaConf.to_container(parent)[name]  # type: ignore
        wanted = re.search(r"\$\{([\w.]+)\}", str(value))
        yield Key(path, value, "missing", f"pass {wanted[1] if wanted else path}=...")
    else:
        is_placeholder = isinstance(value, str) and _PLACEHOLDER.fullmatch(value)
        yield Key(path, value, "missing", f"pass {path}=...") if is_placeholder else Key(path, value)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2].replace("-", "_")


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]
