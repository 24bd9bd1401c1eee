"""The base class of the model configs."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    import torch


@dataclass(kw_only=True)
class ModelConfig(ABC):
    """An architecture's options. They are stored in the model folder, and `build_model` takes them."""

    architecture: ClassVar[str]
    uses_every_parameter: ClassVar[bool] = True  # in every batch, so ranks need not look for unused parameters

    @abstractmethod
    def default_learning_rate(self) -> float:
        """Adam's peak learning rate for a model of this size."""

    @property
    def base(self) -> "ModelConfig":
        """The config of the built-in model that this one extends, or else this config."""
        return self

    @property
    def position_limit(self) -> int | None:
        """The maximum source or target length, if the model has learned positions."""
        return None

    @property
    def can_rewind(self) -> bool:
        """Whether the decoder is known to support speculative decoding."""
        return False

    def usable_dtype(self, dtype: "torch.dtype") -> "torch.dtype":
        """The dtype to compute in when the user asks for `dtype`."""
        return dtype

    def options(self) -> dict[str, Any]:
        """The `model.*` options. `type(self)(**options)` gives an equal config."""
        return asdict(self)

    def shape_options(self) -> dict[str, Any]:
        """The options that the weights depend on. Dropouts and loss costs may change between runs."""
        return {key: value for key, value in self.options().items() if not key.endswith(("dropout", "_cost"))}

    def defaults(self) -> dict[str, Any]:
        """The values that the options have in a model that was saved before they existed."""
        return type(self)().options()

    def replace(self, **options: Any) -> Self:
        return replace(self, **options)

    def picklable(self) -> Self:
        """A config that builds the same model when it is sent to another process."""
        return self

    def with_defaults(self) -> Self:
        """Make every default explicit, so that a saved model survives a change to them."""
        return self.replace(**self.defaults() | self.options())
