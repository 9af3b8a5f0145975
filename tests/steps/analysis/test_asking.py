"""How a model is asked: the join of context and continuation, chat templates, and the settings of generation."""

from types import SimpleNamespace

import numpy as np
import pytest

from executor import InputError
from steps import HarnessTask, Task, task_step
from steps.core.inference.drawing import draw
from steps.data.tasks import read_items
from steps.formats.text_encoding import TextEncoder
from steps.formats.tokens.tokenizer_files import require_tokenizer
from steps.inference.tasks.decoding import Decoding
from steps.inference.tasks.scoring import encode_pairs, score_items
from tests.steps.analysis.test_tasks import source_of
from tests.support.tokenizer_kinds import save_tokenizer

TEMPLATE = (
    "{% for each in messages %}<s>{{ each.role }}\n{{ each.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def encoder_of(folder, kind="bytes", **settings):
    return TextEncoder(require_tokenizer(str(save_tokenizer(folder, kind, **settings))))


@pytest.mark.parametrize(
    ("kind", "context", "ending", "tokens"),
    [
        ("bytes", "x4", "2", ["2"]),
        ("bytes", "x4", "2y", ["2", "y"]),
        ("spaced bytes", "x4", "2y", ["2", "y"]),
        ("sentencepiece", "x<", "/y", ["/", "y"]),
        ("unigram", "a th", "e the", ["e", "▁the"]),
    ],
)
def test_a_continuation_is_scored_whole_where_a_token_spans_the_join(tmp_path, kind, context, ending, tokens):
    encoder = encoder_of(tmp_path, kind)
    ((before, after),) = encode_pairs([(context, ending)], encoder)
    assert (before, [encoder.files.tokens[index] for index in after]) == (encoder.encode_document(context), tokens)


def test_a_chat_task_needs_a_template(tmp_path):
    items = read_items(Task(source_of(tmp_path, [{"context": "a", "continuation": "b"}]), chat=True))
    with pytest.raises(InputError, match="no chat template"):
        score_items({"quiz": items}, encoder_of(tmp_path / "model"), score=None, longest=99)


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ({"num_beams": 4}, {}, "the task sets num_beams"),
        ({"repetition_penality": 2}, {}, "the task sets repetition_penality"),
        ({}, {"bad_words_ids": [[3]]}, "generation_config.json sets bad_words_ids"),
        ({"do_sample": True}, {"min_p": 0.1}, "min_p"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(task, model, message):
    Decoding.of({"do_sample": False, "num_beams": 1}, {"min_p": 0.1, "bos_token_id": 1}, [])
    with pytest.raises(InputError, match=message):
        Decoding.of({"do_sample": False} | task, model, [])


def test_only_a_task_that_may_generate_has_the_second_version(tmp_path):
    pytest.importorskip("lm_eval")

    def version(task):
        return task_step("scores", tmp_path, {"mine": task}).version

    assert [version(HarnessTask(name)) for name in ("piqa", "gsm8k")] == [1, 2]
    for kind, expected in (("multiple_choice", 1), ("generate_until", 2)):
        (tmp_path / "mine.yaml").write_text(f"output_type: {kind}")
        assert version(HarnessTask("mine", folder=tmp_path)) == expected


@pytest.mark.slow
class TestAgainstTheHarness:
    @staticmethod
    def peer(folder, **generation):
        """Return the harness's own backend with a small random model, which is saved in `folder`."""
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        backend = pytest.importorskip("lm_eval.models.huggingface").HFLM
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.3}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=0))
        model.generation_config.update(**generation)
        model.save_pretrained(folder)
        return backend(model, tokenizer=tokenizer, device="cpu")

    def test_answers_are_generated_alike(self, tmp_path):
        encoder = encoder_of(tmp_path, "wordpiece", clean_up_tokenization_spaces=True)
        theirs = self.peer(tmp_path, repetition_penalty=1.5)
        from steps.core.inference.finished_model import model_on_one_device
        from steps.formats.huggingface.model_settings import generation_settings
        from steps.inference.tasks.harness import HarnessModel

        ours = HarnessModel(model_on_one_device(str(tmp_path)), encoder, [0], generation_settings(str(tmp_path)))
        # With these tokens suppressed, the model often writes special tokens and full stops.
        few = [index for token, index in encoder.files.ids.items() if token not in ("</s>", "<s>", ".", "a", "##b")]
        settings = [
            {},
            {"repetition_penalty": 1.0, "no_repeat_ngram_size": 2},
            {"suppress_tokens": few, "min_new_tokens": 10},
            {"suppress_tokens": few, "min_new_tokens": 10, "until": ["<s>"]},
            {"do_sample": True, "temperature": 5.0, "top_k": 1},
        ]
        requests = [
            SimpleNamespace(args=(prompt, {"until": [], "max_gen_toks": 16} | each))
            for each in settings
            for prompt in ("a b", "xyz", "12 3")
        ]
        assert ours.generate_until(requests) == theirs.generate_until(requests)

    def test_sampling_keeps_the_tokens_that_transformers_keeps(self):
        torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
        logits = np.random.default_rng(0).normal(size=200).astype(np.float32)
        theirs = transformers.TopKLogitsWarper(50)(None, torch.tensor(logits[None]) / 0.7)
        theirs = transformers.TopPLogitsWarper(0.8)(None, theirs)[0].numpy()
        sampling = Decoding.of({"do_sample": True, "temperature": 0.7}, {"top_p": 0.8}, []).sampling_of(1)
        keys, settings = np.arange(8000, dtype=np.uint32).reshape(-1, 2), (0.7, sampling.top_k, sampling.top_p)
        rows, options = np.tile(logits, (4000, 1)), {"is_greedy": False, "has_top_k": True, "has_top_p": True}
        shares = np.bincount(draw(rows, keys, np.zeros(4000, np.int32), settings, **options)[0], minlength=200) / 4000
        assert (shares > 0).tolist() == np.isfinite(theirs).tolist()
        assert shares == pytest.approx(torch.tensor(theirs).softmax(0).numpy(), abs=0.015)

    def test_a_chat_task_asks_alike(self, tmp_path):
        encoder = encoder_of(tmp_path, chat_template=TEMPLATE)
        theirs = self.peer(tmp_path)
        records = [{"query": f"{n} is", "choices": ["even", "odd"], "gold": n % 2} for n in range(3)]
        source, examples = source_of(tmp_path, records[:1]), source_of(tmp_path, records[1:], "examples.jsonl")
        task = Task(source, shots=2, examples=examples, example_order="first", description="Say.", chat=True)
        asked = []

        def score(requests):
            asked.extend(requests)
            return [SimpleNamespace(log_probability=-1.0)] * len(requests)

        score_items({"quiz": read_items(task)}, encoder, score, longest=999)
        config = {
            "task": "quiz",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": source.files[0], "train": examples.files[0]}},
            "test_split": "test",
            "fewshot_split": "train",
            "fewshot_config": {"sampler": "first_n"},
            "num_fewshot": 2,
            "description": "Say.",
            "output_type": "multiple_choice",
            "doc_to_text": "query",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        }
        config["dataset_kwargs"]["cache_dir"] = str(tmp_path / "cache")
        peer = pytest.importorskip("lm_eval.api.task").ConfigurableTask(config=config)
        peer.build_all_requests(
            apply_chat_template=True, fewshot_as_multiturn=True, chat_template=theirs.apply_chat_template
        )
        assert asked == [theirs._encode_pair(*each.args) for each in peer.instances]
