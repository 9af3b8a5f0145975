"""Compile real steps for accelerators that are not here, and compare their memory with the planner's.

./run -m benchmarks.compiled [--hardware h100] [CASE ...]
"""

import argparse
from dataclasses import replace

from experiments.aquila_3b import MODEL as AQUILA_3B
from experiments.exp4021 import FULL
from infra.table import columns
from steps import Latent, MeshConfig, ModelConfig
from steps.config.resolved_run import UpdateRule
from steps.planner import Estimate, find_hardware
from steps.planner.hardware import GIB
from steps.planner.run_layout import describe_layout, training_layout
from steps.training.compiling import compile_elsewhere
from steps.training.config import update_rule_of

LLAMA_8B = ModelConfig(
    vocab_size=128256,
    hidden_dim=4096,
    intermediate_dim=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    max_seq_len=4096,
)
LLAMA_1B = replace(LLAMA_8B, hidden_dim=2048, intermediate_dim=8192, num_layers=16, tie_embeddings=True)
LLAMA_70B = replace(LLAMA_8B, hidden_dim=8192, intermediate_dim=28672, num_layers=80, num_heads=64)
OLMOE = ModelConfig(
    vocab_size=50304,
    hidden_dim=2048,
    intermediate_dim=1024,
    num_layers=16,
    num_heads=16,
    max_seq_len=4096,
    qk_norm=True,
    qk_norm_across_heads=True,
    num_experts=64,
    num_experts_per_token=8,
)
QWEN3_30B = ModelConfig(
    vocab_size=151936,
    hidden_dim=2048,
    intermediate_dim=768,
    num_layers=48,
    num_heads=32,
    num_kv_heads=4,
    head_dim=128,
    max_seq_len=4096,
    qk_norm=True,
    num_experts=128,
    num_experts_per_token=8,
)
DEEPSEEK_16B = ModelConfig(  # The sizes of DeepSeek-V2-Lite, with V3's routing.
    vocab_size=102400,
    hidden_dim=2048,
    intermediate_dim=10944,
    num_layers=27,
    num_heads=16,
    head_dim=192,
    max_seq_len=4096,
    latent_attention=Latent(query_rank=0, key_value_rank=512, rope_size=64, value_size=128),
    num_experts=64,
    num_experts_per_token=6,
    expert_intermediate_dim=1408,
    shared_expert_intermediate_dim=2816,
    num_dense_layers=1,
    router_scores="sigmoid",
    balance_bias_rate=0.001,
)
WINDOWED_1B = replace(
    AQUILA_3B,
    hidden_dim=1536,
    intermediate_dim=6144,
    num_layers=24,
    max_seq_len=8192,
    qk_norm=True,
    norm_placement="sandwich",
    sliding_window=1024,
    window_pattern="LLLG",
)
# A model, the devices, the micro-batch, the recomputation, and the mesh.
CASES: dict[str, tuple[ModelConfig, int, int, bool | str, dict[str, int]]] = {
    "exp4021": (FULL.model, 4, 16, False, {"data": 4}),
    "exp4021-full": (FULL.model, 1, 64, True, {}),
    "exp4021-hosts": (FULL.model, 16, 16, "selective", {"fsdp": 2, "expert": 2}),
    "aquila": (AQUILA_3B, 4, 2, False, {"tensor": 2, "fsdp": 1}),
    "aquila-selective": (AQUILA_3B, 8, 2, "selective", {"fsdp": 8}),
    "aquila-hosts": (AQUILA_3B, 16, 8, True, {"fsdp": 8}),
    "llama-hosts": (LLAMA_8B, 16, 1, False, {"fsdp": 16}),
    "llama-full": (LLAMA_8B, 8, 4, True, {"fsdp": 4, "tensor": 2}),
    "llama-1b": (LLAMA_1B, 8, 8, False, {"fsdp": 8}),
    "llama-70b": (LLAMA_70B, 32, 2, True, {"fsdp": 32}),
    "llama-70b-128k": (replace(LLAMA_70B, max_seq_len=2**17), 64, 1, True, {"fsdp": 8, "context": 8}),
    "olmoe": (OLMOE, 8, 8, "selective", {"fsdp": 8}),
    "qwen3-experts": (QWEN3_30B, 32, 4, True, {"fsdp": 4, "expert": 8}),
    "deepseek-context": (DEEPSEEK_16B, 8, 2, True, {"fsdp": 2, "context": 2, "expert": 2}),
    "deepseek-hosts": (DEEPSEEK_16B, 16, 4, True, {"fsdp": 4, "expert": 4}),
    "windowed": (WINDOWED_1B, 1, 1, False, {}),
    "windowed-full": (WINDOWED_1B, 8, 8, True, {"fsdp": 8}),
}


def planned(case: str, hardware: str) -> tuple[UpdateRule, Estimate]:
    model, devices, micro_batch, remat, mesh = CASES[case]
    settings = replace(FULL.trainer, micro_batch_size=micro_batch, remat=remat, mesh=MeshConfig(**mesh))
    rule = update_rule_of(replace(FULL, model=model, steps=1, batch_size=256, trainer=settings))
    return rule, training_layout(rule, find_hardware(hardware), devices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--hardware", default="h100")
    arguments = parser.parse_args()
    rows = [("", "devices", "layout", "planned GiB", "compiled GiB", "error", "kernels")]
    for case in arguments.cases or CASES:
        rule, estimate = planned(case, arguments.hardware)
        found, expected = compile_elsewhere(rule, estimate), estimate.peak_bytes / GIB
        row = case, str(estimate.layout.devices), describe_layout(estimate), f"{expected:.1f}"
        if gib := found.get("compiled_memory_gib"):
            rows.append((*row, f"{gib:.1f}", f"{expected / gib - 1:+.0%}", ", ".join(found["kernels"])))
        else:
            rows.append((*row, "", "", found["compiler_error"].splitlines()[0]))
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    main()
