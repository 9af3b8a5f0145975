"""A Hugging Face folder with random weights, a tokenizer and a chat template."""

import json
from dataclasses import replace

import jax

from steps.core.model.huggingface.saving import save_weights
from steps.core.update.trainer import Trainer
from steps.formats.huggingface.model_families import to_huggingface
from steps.training.config import update_rule_of
from tests.support.corpus import write_tokenizer
from tests.support.training import DENSE, tiny_config

LLAMA = replace(DENSE, vocab_size=320, num_layers=1, max_seq_len=64)
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}>{{ m.content }}<end>{% else %}{{ m.content }}\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


def write_model(folder, model=LLAMA, seed=0, family=None):
    trainer = Trainer(update_rule_of(tiny_config(model, seed=seed)), jax.devices()[:1])
    about = to_huggingface(model, family) | {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    save_weights(str(folder), trainer.model.transformer, trainer.initial_state().weights, about)
    return str(folder)


def write_chat_model(folder, model=LLAMA):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return write_model(folder, model)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
