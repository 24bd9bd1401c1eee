"""The Transformer's encoder and decoder layers."""

from torch import Tensor, nn

from nmt.errors import UserError
from nmt.models.config import TransformerConfig
from nmt.models.layers.attention import AnyMask, Attention, CrossAttention, LayerCache, SelfAttention
from nmt.models.layers.blocks import BlockOptions, FeedForward, Norm, Projection
from nmt.models.overrides import is_stock
from nmt.ops.attention import Mask


class EncoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention, self.feed_forward = SelfAttention(config), FeedForward(config)

    def forward(self, x: Tensor, mask: Mask) -> Tensor:
        return self.feed_forward(self.self_attention(x, mask))


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = SelfAttention(config), CrossAttention(config)
        self.feed_forward = FeedForward(config)

    def forward(
        self, x: Tensor, cross_kv: Tensor, self_mask: AnyMask, cross_mask: AnyMask, cache: LayerCache = None
    ) -> Tensor:
        return self.feed_forward(self.cross_attention(self.self_attention(x, self_mask, cache), cross_kv, cross_mask))


def cross_attention_of(layer: nn.Module) -> CrossAttention:
    """Find a decoder layer's block, also if a user has wrapped either, as in an adapter."""
    blocks = (block for name, block in layer.named_modules() if "cross_attention" in name.split("."))
    if (block := next((one for one in blocks if isinstance(one, CrossAttention)), None)) is None:
        raise UserError("each decoder layer needs an nmt.CrossAttention named cross_attention, for the source's keys")
    return block


_BLOCKS: dict[type, tuple[type, ...]] = {
    EncoderLayer: (SelfAttention, FeedForward),
    DecoderLayer: (SelfAttention, CrossAttention, FeedForward),
}


def are_stock_layers(layers: nn.ModuleList, config: TransformerConfig) -> bool:
    """Whether the layers are alike, and as `config` builds them. Kernels that restate a layer rely on that."""
    if not (is_stock(layers) and all(tuple(map(type, one.children())) == _BLOCKS.get(type(one)) for one in layers)):
        return False
    blocks, options = [block for layer in layers for block in layer.children()], BlockOptions.from_config(config)
    attentions = [block for block in blocks if isinstance(block, Attention)]
    return (
        len({block.scale for block in attentions}) == 1
        and all(block.heads == config.heads for block in attentions)
        and all(block.options == options for block in blocks)
        and all(type(part) is (Norm if part is one.norm else Projection) for one in blocks for part in one.children())
    )
