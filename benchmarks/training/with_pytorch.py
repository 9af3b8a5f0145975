"""transformers' Llama and Qwen2-MoE, eager, with SDPA and fused AdamW."""

import json
import sys
import time
from types import SimpleNamespace

import torch
import transformers

shape = SimpleNamespace(**json.loads(sys.argv[1]))
torch.manual_seed(0)
common = {
    "vocab_size": shape.vocab,
    "hidden_size": shape.hidden,
    "intermediate_size": shape.mlp,
    "num_hidden_layers": shape.layers,
    "num_attention_heads": shape.heads,
    "num_key_value_heads": shape.heads,
    "tie_word_embeddings": False,
    "use_cache": False,
}
config: transformers.PreTrainedConfig
if shape.experts:
    widths = {"moe_intermediate_size": shape.mlp, "shared_expert_intermediate_size": shape.shared}
    config = transformers.Qwen2MoeConfig(**common, **widths, num_experts=shape.experts, num_experts_per_tok=shape.top)
else:
    config = transformers.LlamaConfig(**common)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
seconds = []
for _ in range(shape.warmup + shape.steps):
    began = time.perf_counter()
    tokens = torch.randint(shape.vocab, (shape.batch, shape.seq))
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - began)
print(json.dumps(seconds[shape.warmup :]))
