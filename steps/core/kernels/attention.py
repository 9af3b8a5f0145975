"""Causal attention within documents, with the platform's best kernel. No kernel builds a seq × seq array.

Values may have a smaller head size than keys. With a window, a query sees that many tokens, counting its own.
With a cap, a score x becomes cap · tanh(x / cap).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from steps.core.kernels.blockwise import blockwise_attention
from steps.core.kernels.kernel_set import KernelSet
from steps.core.kernels.saving import OPERAND, as_operand
from steps.planner.kernel_sizes import TPU_LANES

Queries = Float[Array, "batch seq heads dim"]
Keys = Float[Array, "batch seq kv dim"]


def attention(
    query: Queries,
    key: Keys,
    value: Keys,
    *,
    segments: Int[Array, "batch seq"] | None,
    kernels: KernelSet,
    window: int | None = None,
    cap: float | None = None,
) -> Queries:
    query, key, value = as_operand((query, key, value))
    window = window if window and window < query.shape[1] else None
    kernel = attention_kernel(kernels, key, value, masked=segments is not None or window is not None, cap=cap)
    if kernel == "splash":
        return splash_attention(query, key, value, segments, window=window, cap=cap, interpret=kernels.interpret)
    if kernel == "cudnn":
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    segments = jnp.zeros(query.shape[:2], jnp.int32) if segments is None else segments
    if kernel == "flash":
        from steps.core.kernels.flash import flash_attention

        return flash_attention(query, key, value, segments, window=window, cap=cap)
    return blockwise_attention(query, key, value, segments, 128 if kernels.platform == "cpu" else 512, window, cap)


def attention_kernel(kernels: KernelSet, key: Any, value: Any, *, masked: bool, cap: float | None = None) -> str:
    """Name the first of the allowed kernels that can take keys and values of these shapes."""
    _, seq, _, dim = key.shape
    # cuDNN takes a document mask only as a seq × seq array, and JAX passes it no cap.
    is_plain = not masked and cap is None and key.shape == value.shape
    suits = {
        "splash": seq % TPU_LANES == 0 and key.dtype != jnp.float16,
        "cudnn": is_plain and key.dtype != jnp.float32 and dim <= 128 and dim % 8 == 0 and seq % 2 == 0,
        "flash": key.dtype != jnp.float32 and max(dim, value.shape[3]) <= 256,
    }
    return next((name for name in suits if suits[name] and name in kernels.fused), "blockwise")


def splash_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    segments: Int[Array, "batch seq"] | None,
    *,
    window: int | None = None,
    cap: float | None = None,
    interpret: bool = False,
) -> Queries:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, seq, heads, dim = query.shape
    # MaxText's recipes use blocks of 1024, computed 512 keys at a time. Wide rows need smaller blocks to fit in a
    # core's memory, and a short window needs them so that there is something to skip.
    is_narrow = dim * query.dtype.itemsize <= 256 and (window or seq) >= 2048
    block = next(size for size in (1024 if is_narrow else 512, 512, 256, TPU_LANES) if seq % size == 0)
    stored = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq"), block)
    computed = dict.fromkeys(("block_kv_compute", "block_kv_dkv_compute", "block_kv_dq"), min(block, 512))
    settings: dict[str, Any] = stored | computed
    visible = splash.LocalMask((seq, seq), (window - 1, 0), 0) if window else splash.CausalMask((seq, seq))
    mask = splash.MultiHeadMask([visible] * heads)
    kernel = splash.make_splash_mha_single_device(
        mask,
        block_sizes=splash.BlockSizes(**settings),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name=OPERAND,
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (query * dim**-0.5, key, value)), ids).swapaxes(1, 2)
