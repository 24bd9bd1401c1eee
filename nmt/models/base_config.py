"""What every architecture's config offers."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    import torch


@dataclass(kw_only=True)
class ModelConfig(ABC):
    """An architecture's settings. They are stored in the model folder, and build the model."""

    architecture: ClassVar[str]
    uses_every_parameter: ClassVar[bool] = True  # in every batch, so that ranks need not compare which they used
    is_thread_safe: ClassVar[bool] = True  # several threads may decode with one model

    @abstractmethod
    def default_learning_rate(self) -> float:
        """Adam's peak rate for a model of this size."""

    @property
    def position_limit(self) -> int | None:
        """The longest source or target that the model has positions for, if there is a limit."""
        return None

    def usable_dtype(self, dtype: "torch.dtype") -> "torch.dtype":
        """The type to compute in, where `dtype` is asked for."""
        return dtype

    def options(self) -> dict[str, Any]:
        """The keys under `model`. The class makes an equal config from them."""
        return asdict(self)

    def shape_options(self) -> dict[str, Any]:
        """The settings that weights are bound to. Dropouts and costs may change from one run to the next."""
        return {key: value for key, value in self.options().items() if not key.endswith(("dropout", "_cost"))}

    def defaults(self) -> dict[str, Any]:
        """What a setting was in a model that was saved before the setting existed."""
        return type(self)().options()

    def replace(self, **settings: Any) -> Self:
        return replace(self, **settings)

    def picklable(self) -> Self:
        """One that can be sent to another process, and builds the same model there."""
        return self

    def with_defaults(self) -> Self:
        """With every default spelt out, so that a saved model outlives a change to them."""
        return self.replace(**self.defaults() | self.options())
