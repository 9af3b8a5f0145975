"""What an experiment says about a run's inputs. A plan knows this before any of them exists."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from steps.config.mixture import Mixture
from steps.training.chat_runs import declares_conversations
from steps.training.checks.leaks import find_leak
from steps.training.config import TrainConfig, origin_of
from steps.training.model_source import training_config


class DeclaredInputs:
    """The steps behind the paths of a `ResolvedRun`. Nothing is worked out until a hook asks for it."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config

    @property
    def tokens(self) -> dict[str, Any]:
        return tokens_by_name(self._config.data)

    @property
    def weights(self) -> Any:
        return self._config.branch.parent_step if self._config.branch else self._config.initial_weights

    @property
    def frozen(self) -> Any:
        return self._config.objective and self._config.objective.frozen

    @property
    def origin(self) -> Any:
        return origin_of(self._config).weights

    @property
    def tokens_of_parent(self) -> list[Any]:
        parent = training_config(self._config.branch.parent_step) if self._config.branch else None
        return list(tokens_by_name(parent.data).values()) if parent else []

    @property
    def has_conversations(self) -> bool:
        return declares_conversations(self._config.data)

    @cached_property
    def leak(self) -> str | None:
        """An error message, if the run is trained on text that it holds out."""
        return find_leak(self._config, self._config.data.validation)


def tokens_by_name(data: Any) -> dict[str, Any]:
    """Return the tokens of each component and held-out set, by the name that a message gives them."""
    if not isinstance(data, Mixture) or not isinstance(data.components, Mapping):
        return {}
    training = {f"the component {name}": getattr(each, "tokens", None) for name, each in data.components.items()}
    return training | {f"the held-out set {name}": tokens for name, tokens in data.validation.items()}
