"""A small GPT: ordinary PyTorch that knows nothing about ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """Each position looks at itself and the ones before it. 4·width² weights."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot be divided among {heads} heads")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # (batch, time, 3, head, channel)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, head, time, channel)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    """The unit of sharding: 12·width² + 13·width parameters."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return output


class GPT(nn.Module):
    """Modules are registered in the order they run, so backward meets them in reverse."""

    def __init__(
        self,
        vocab: int = 256,
        width: int = 64,
        blocks: int = 4,
        heads: int = 4,
        context: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.context = context
        self.token_embedding = nn.Embedding(vocab, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens (batch, time) to the logits of each one's successor (batch, time, vocab)."""
        length = tokens.shape[1]
        if length > self.context:
            raise ValueError(f"{length} tokens do not fit a context of {self.context}")
        positions = torch.arange(length, device=tokens.device)
        x = self.token_embedding(tokens) + self.position_embedding(positions)
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


def next_token_loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy in nats a token, in FP32 or wider. Targets of -100 are padding."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)


@torch.no_grad()
def sample(
    model: GPT, prompt: Tensor, length: int, *, temperature: float = 0.8, seed: int = 0
) -> Tensor:
    """The 1-D `prompt`, which is on the model's device, followed by `length` drawn tokens."""
    if not len(prompt):
        raise ValueError("the prompt needs at least one token")
    generator = torch.Generator().manual_seed(seed)  # leaves training's random state alone
    tokens, was_training = prompt.long(), model.training
    model.eval()
    try:
        for _ in range(length):
            logits = model(tokens[None, -model.context :])[0, -1].float().cpu()
            drawn = torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)
            tokens = torch.cat([tokens, drawn.to(tokens.device)])
    finally:
        model.train(was_training)
    return tokens
