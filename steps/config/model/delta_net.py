"""The sizes of a gated DeltaNet layer, and the counts that follow from them."""

from dataclasses import dataclass, fields

from infra import IdentityConfig, InputError
from infra.errors import require_int

CHUNK = 64  # In training, the recurrence advances by this many tokens at a time.


@dataclass(frozen=True, kw_only=True)
class DeltaNet(IdentityConfig):
    """Gated DeltaNet (Yang et al., arXiv 2412.06464), a linear attention with a state of fixed size."""

    key_heads: int  # Queries have as many.
    value_heads: int  # A multiple of `key_heads`.
    key_size: int
    value_size: int
    conv_size: int = 4  # How many tokens the convolution before the recurrence sees, counting its own.

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    def matrix_weights(self, hidden: int) -> int:
        return hidden * (2 * self.key_width + 3 * self.value_width + 2 * self.value_heads)

    @property
    def other_weights(self) -> int:
        return self.conv_size * (2 * self.key_width + self.value_width) + 2 * self.value_heads + self.value_size

    def mixing_flops(self, seq_len: int) -> int:
        """Return the FLOPs per token of the recurrence: the products and the solve within a chunk, and the state's."""
        chunk, key, value = min(CHUNK, seq_len), self.key_size, self.value_size
        padded = -(-seq_len // chunk) * chunk
        return round(self.value_heads * (chunk * (5 * key + 3 * value) + 6 * key * value) * padded / seq_len)

    @property
    def mixing_elements(self) -> int:
        """Return about how many numbers per token the backward pass of one layer holds, by XLA's analysis on a CPU."""
        state = self.key_size * self.value_size // CHUNK
        return self.value_heads * (12 * CHUNK + 16 * (self.key_size + self.value_size) + 4 * state)

    def check_config(self) -> None:
        for field in fields(self):
            require_int(f"delta_net.{field.name}", getattr(self, field.name))
        if self.value_heads % self.key_heads:
            raise InputError(f"value_heads {self.value_heads} must be a multiple of key_heads {self.key_heads}")
