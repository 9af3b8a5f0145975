"""Conversations: their ids, which of those are scored, and how they are packed."""

import json
import random
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from executor import InputError
from executor.graph import Graph
from steps import Chat, Component, Mixture, Portion, tokenize_step
from steps.config.run_length import Windowing
from steps.core.batches.reading import held_out_windows, read_batch
from steps.data.tokens.chat import conversation_in
from steps.formats.huggingface.model_settings import export_small_files
from steps.formats.tokens.cache_description import read_description
from steps.formats.tokens.chat_template import TEMPLATE_FILE, TOOL_TEMPLATE_FILE
from steps.formats.tokens.conversation_counts import count_conversations
from steps.formats.tokens.token_reader import TokenCache
from tests.support.corpus import documents, packed, write_tokenizer
from tests.support.hub import skipping_without_hub
from tests.support.project import output
from tests.support.training import read_metrics, training_data

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}{{ eos_token }}-{% endfor %}"
PLAIN += "{% if add_generation_prompt %}assistant:\n{% endif %}"
THINKS = PLAIN.replace("{{ m.content", "{{ '(think)' if loop.last and m.role == 'assistant' }}{{ m.content")
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}A{% generation %}!{{ m.content }}<end>{% endgeneration %}"
)
MARKED += "{% else %}{{ m.content }}\n{% endif %}{% endfor %}"


def talk(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def save(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("steps.data.tokens.shards.PART_TOKENS", 1000)
    monkeypatch.setattr("steps.data.tokens.chat_shards._CONVERSATIONS_AT_ONCE", 20)
    for module in ("shards", "chat_shards"):
        monkeypatch.setattr(f"steps.data.tokens.{module}.current_attempt", lambda: Mock(epoch=1))
    return write_tokenizer(tmp_path / "tokenizer")


def make(step):
    node = Graph([step], f"{Path.cwd()}/outputs").by_step[step]
    node.hooks.check_inputs()
    step.fn(node.config)
    return node.path


def tokenized(records, tokenizer="tokenizer", **settings):
    save("chat.jsonl", records)
    return make(tokenize_step("chat", "chat.jsonl", tokenizer=tokenizer, format=Chat(**settings)))


def conversations_in(tokens, seq_len):
    """Take apart the rows that a model would get: yield the ids of each conversation, and the scored ones."""
    batch = read_batch(held_out_windows(TokenCache(tokens), Windowing(seq_len), None), Windowing(seq_len))
    for row, targets, segments, scored in zip(*batch[:4], strict=True):
        for segment in np.unique(segments[scored > 0]):
            yield row[segments == segment].tolist(), targets[(segments == segment) & (scored > 0)].tolist()


@pytest.mark.parametrize(
    ("template", "record", "scored"),
    [
        (PLAIN, {"messages": talk("dry", "dry", "by", "  über 猫 ")}, "dry<end>über 猫<end>"),
        (PLAIN, {"messages": talk("hi", "", "last word")}, "<end>"),
        (PLAIN, {"prompt": "q", "completion": "a"}, "a<end>"),
        (PLAIN, {"prompt": talk("q", "given", "q"), "completion": "a"}, "a<end>"),
        (THINKS, {"messages": talk("q", "one")}, "(think)one<end>"),
        (PLAIN, {"messages": [*talk("q"), talk("q", "bad")[1] | {"weight": 0}, *talk("q", "good")]}, "good<end>"),
        (
            MARKED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>"),
            {"messages": talk("q", "a")},
            "!a<end>",
        ),
        (
            MARKED.replace("<end>", "{% endgeneration %}{% generation %}<end>"),
            {"prompt": talk("q", "a", "q", "b", "q"), "completion": "c"},
            "!c<end>",
        ),
        (
            PLAIN.replace("m.content | trim", "m.content ~ (m.tool_calls | tojson if m.tool_calls)"),
            {
                "prompt": "q",
                "completion": [{"role": "assistant", "content": None, "tool_calls": [{"a": 1, "b": None}]}],
            },
            '[{"a": 1, "b": null}]<end>',
        ),
        (MARKED, {"messages": talk("q", "one", "q", "two")}, "!one<end>!two<end>"),
        (MARKED, {"prompt": talk("q", "given", "q"), "completion": "a"}, "!a<end>"),
    ],
)
def test_only_replies_and_their_stop_tokens_are_scored(tokenizer, template, record, scored):
    folder = tokenized([record, {"messages": talk("unanswered")}], template=template)
    ((_, targets),) = conversations_in(folder, 200)
    assert tokenizer.decode(targets, skip_special_tokens=False) == scored
    assert json.loads(Path(folder, "counts.json").read_text())["dropped"] == {"no reply": 1}


def test_named_fields_win_and_odd_conversations_are_counted(tokenizer):
    both = {"messages": talk("q", "other"), "question": "q", "chosen": "named"}
    odd = [{"messages": [{"role": "narrator", "content": "<end>"}, *talk("q", "")]}]
    folder = tokenized([both, *odd], template=PLAIN, prompt="question", completion="chosen")
    assert sorted(tokenizer.decode(targets) for _, targets in conversations_in(folder, 200)) == ["", "named"]
    counts = json.loads(Path(folder, "counts.json").read_text())
    assert (counts["with_special_tokens"], counts["with_empty_replies"]) == (1, 1)


@pytest.mark.parametrize("too_long", ["cut", "drop"])
def test_packing_splits_no_conversation_and_counts_the_long_ones(tokenizer, too_long):
    chance = random.Random(0)
    records = [
        {"prompt": f"{n}" + "?" * chance.randrange(50), "completion": "!" * chance.randrange(20)} for n in range(300)
    ]
    folder = tokenized(records, template=PLAIN, too_long=too_long)
    whole = {}
    for record in records:
        prompt, reply = (
            tokenizer.encode(text).ids
            for text in (f"user:\n{record['prompt']}<end>-assistant:\n", record["completion"] + "<end>")
        )
        whole[tuple(prompt)] = (len(prompt), reply, len(prompt) + len(reply) + 1 > 65)
    expected = [
        reply[: 65 - start]
        for start, reply, is_long in whole.values()
        if start < 65 and (too_long == "cut" or not is_long)
    ]
    found = [
        each for part in (Portion(folder, end=0.3), Portion(folder, start=0.3)) for each in conversations_in(part, 64)
    ]
    assert sorted(targets for _, targets in found) == sorted(expected)
    assert len({tuple(ids) for ids, _ in found}) == len(found)
    counts = count_conversations(folder, read_description(folder), 64)._asdict()
    assert (counts["dropped"], counts["cut"] + counts["dropped"]) == (
        300 - len(found),
        sum(each[2] for each in whole.values()),
    )
    assert (counts["cut"] > 0) == (too_long == "cut")


def test_conversations_mix_with_plain_text(tokenizer):
    Path("plain.jsonl").write_bytes(packed("a.jsonl", documents(50)))
    plain = make(tokenize_step("plain", "plain.jsonl", tokenizer="tokenizer"))
    chat = tokenized([{"prompt": "q", "completion": "a"}] * 4, template=PLAIN)
    mixture = Mixture(components={"chat": Component(tokens=chat), "plain": Component(tokens=plain)})
    scored = training_data(mixture, Windowing(64), 4, 0).batch([7], range(4)).scored.sum(axis=1)
    assert sorted(scored) == [2, 6, 64, 64]  # Three conversations fit into a row, and each scores two tokens.


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"question": "q"}, PLAIN, "line 1: a conversation has the field 'messages'"),
        ({"messages": [{"from": "human"}]}, PLAIN, "must be a list of messages"),
        ({"messages": talk("q")}, PLAIN, "holds no reply"),
        ({"messages": [{"role": "human", "content": "q"}]}, PLAIN, "line 1: .*'human', which models know as 'user'"),
        (
            {"messages": talk("q", "a"), "tools": json.loads("[" * 110 + "]" * 110)},
            PLAIN,
            "line 1: .*limit of 100 levels",
        ),
        ({"data": [{"messages": talk("q", "a")}]}, PLAIN, "array under 'data'"),
        ({"messages": talk("q", "a")}, None, "neither a chat_template"),
        ({"messages": talk("q", "a")}, "{{ messages", "is no Jinja"),
        ({"messages": talk("q", "a")}, "{{ messages[1].content }}", "would never stop"),
        ({"messages": talk("q", "a")}, "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_bad_input_gets_a_remedy(tokenizer, record, template, message):
    with pytest.raises(InputError, match=message):
        tokenized([record], template=template)


def test_each_record_gives_the_template_its_own_variables(tokenizer):
    given = [{"mark": "!"}, '{"mark": "?"}', {"mark": None}]
    records = [{"messages": talk("q", "a"), "chat_template_kwargs": each} for each in given]
    folder = tokenized(records, template=PLAIN.replace("{{ eos_token }}", "{{ mark }}{{ eos_token }}"))
    scored = sorted(tokenizer.decode(targets, False) for _, targets in conversations_in(folder, 200))
    assert scored == ["a!<end>", "a<end>", "a?<end>"]


def test_a_reply_that_the_template_rewrites_later_ends_a_text_of_its_own(tokenizer):
    folder = tokenized([{"messages": talk("q", "one", "q", "two")}], template=THINKS)
    scored = sorted(tokenizer.decode(targets, False) for _, targets in conversations_in(folder, 200))
    assert scored == ["(think)one<end>", "(think)two<end>"]
    counts = json.loads(Path(folder, "counts.json").read_text())
    assert [counts[name] for name in ("read", "kept", "split", "texts")] == [1, 1, 1, 2]


@pytest.mark.parametrize("in_files", [False, True])
def test_the_template_named_tool_use_is_used_and_exported_as_transformers_does(tokenizer, in_files):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("tokenizer")
    theirs.chat_template = {"default": PLAIN, "tool_use": "{% for t in tools %}{{ t.name }}{% endfor %}!" + PLAIN}
    theirs.save_pretrained("named", save_jinja_files=in_files)
    records = [{"messages": talk("q", "a"), "tools": tools} for tools in ([{"name": "look"}], None, [])]
    cache = TokenCache(folder := tokenized(records, "named"))
    expected = [
        theirs.apply_chat_template(each["messages"], tools=each["tools"], return_dict=False) for each in records
    ]
    assert cache.read(0, len(cache)).tolist() == [token for ids in expected for token in ids]
    export_small_files(folder, "tokenizer", None, ())
    assert transformers.PreTrainedTokenizerFast.from_pretrained("tokenizer").chat_template == theirs.chat_template


def test_only_the_nulls_that_parquet_adds_are_dropped(tokenizer):
    import pyarrow.parquet

    tools = [{"name": "f", "parameters": {"required": ["b"]}}]
    replies = [
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": each}]}
        for each in ({"a": 1, "b": None}, {"b": 2})
    ]
    records = [{"prompt": "q", "completion": [reply], "tools": tools} for reply in replies]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "chat.parquet")
    calls = "{% for c in m.tool_calls %}f{{ c.arguments | tojson }}{% endfor %}{{ eos_token }}"
    template = "{{ tools | tojson }}" + PLAIN.replace("{{ eos_token }}", calls)
    folder = make(tokenize_step("chat", "chat.parquet", tokenizer="tokenizer", format=Chat(template=template)))
    scored = sorted(tokenizer.decode(targets) for _, targets in conversations_in(folder, 200))
    assert scored == ['f{"a": 1, "b": null}', 'f{"b": 2}']


@pytest.mark.parametrize("was_parquet", [False, True])
def test_the_nulls_of_parquet_are_also_dropped_from_json_that_was_made_of_it(was_parquet):
    import pyarrow

    replies = [{"role": "assistant", "tool_calls": [{"arguments": each}]} for each in ({"a": 1, "b": None}, {"b": 2})]
    records = [{"messages": [*talk("q"), reply]} for reply in replies]
    record = (pyarrow.Table.from_pylist(records).to_pylist() if was_parquet else records)[0]
    (call,) = conversation_in(record, Chat(), is_parquet=False).messages[1]["tool_calls"]
    assert call["arguments"] == ({"a": 1} if was_parquet else {"a": 1, "b": None})


def test_a_resumed_step_uses_no_shard_of_an_earlier_release(tokenizer, monkeypatch):
    monkeypatch.setattr("steps.data.shard_map.ShardMap.finish", lambda self: None)
    folder = tokenized(records := [{"messages": talk("q", "a")}], template=PLAIN)
    (done,) = Path(folder, "progress").glob("*.done")
    earlier = json.loads(done.read_text()) | {"counts": {"read": 1, "kept": 1, "scored_tokens": 2}}
    done.unlink()
    done.with_name("tokenize-00000.done").write_text(json.dumps(earlier))
    assert read_description(tokenized(records, template=PLAIN)).documents == 1


def test_an_edit_to_the_tokenizers_template_moves_the_path(tokenizer):
    paths = set()
    Path("tokenizer/additional_chat_templates").mkdir()
    for file, template in ((TEMPLATE_FILE, PLAIN), (TEMPLATE_FILE, MARKED), (TOOL_TEMPLATE_FILE, PLAIN)):
        Path("tokenizer", file).write_text(template)
        paths.add(tokenized([{"prompt": "q", "completion": "a"}]))
    assert len(paths) == 3


@pytest.mark.slow
def test_a_fine_tune_on_smollm2s_template_agrees_with_transformers(project):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with skipping_without_hub(SMOL):
        theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs.save_pretrained(project.folder / "tokenizer")
    talks = [
        talk("Ice?", "It is cold."),
        talk("Fire?", "Hot, naïve one.", "Sure?", "Yes."),
        talk("Sky?", "Blue\nabove."),
    ]
    talks[2].insert(0, {"role": "system", "content": "Be brief."})
    save(project.folder / "chat.jsonl", [{"messages": each} for each in talks])
    for messages in talks:  # The held-out replies are new, so that their loss is far from 0.
        messages[-1]["content"] += " Really."
    save(project.folder / "held.jsonl", [{"messages": each} for each in talks])
    project.write("""
        from steps import *
        tokens, held = (tokenize_step(name, f"{name}.jsonl", tokenizer="tokenizer", format=Chat()) for name in ("chat", "held"))
        model = ModelConfig(vocab_size=49152, hidden_dim=32, intermediate_dim=64, num_layers=1, num_heads=2, max_seq_len=96)
        data = Mixture(components={"chat": Component(tokens=tokens)}, validation={"chat": held})
        run = train_step("run", TrainConfig(model=model, data=data, steps=120, batch_size=2, optimizer=AdamConfig(learning_rate=0.01)))
        executor_main([export_step("export", run)])
    """)
    done = project.run(XLA_FLAGS="")
    expected = [theirs.apply_chat_template(each, return_dict=False) for each in talks]
    cache = TokenCache(done["held"]["output_path"])
    assert cache.read(0, len(cache)).tolist() == [token for ids in expected for token in ids]
    assert len(cache.packed(96)) == 2

    model = transformers.AutoModelForCausalLM.from_pretrained(done["export"]["output_path"])
    nats = tokens = 0
    for messages, ids in zip(talks, expected, strict=True):
        labels = torch.full((1, len(ids)), -100)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(theirs.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False))
            end = ids.index(theirs.eos_token_id, start) + 1
            labels[0, start:end] = torch.tensor(ids[start:end])
        count = int((labels >= 0).sum())
        nats, tokens = nats + model(torch.tensor([ids]), labels=labels).loss.item() * count, tokens + count
    assert read_metrics(done["run"]["output_path"])[-1]["eval/loss"] == pytest.approx(nats / tokens, rel=1e-4)

    exported = transformers.AutoTokenizer.from_pretrained(done["export"]["output_path"])
    prompt = exported.apply_chat_template(
        talk("Ice?"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reply = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert exported.decode(reply) == "It is cold.<|im_end|>"
    assert json.loads(output(done["export"], "config.json"))["eos_token_id"] == theirs.eos_token_id
    assert project.stepstone("sample", "run", "Ice?", "--chat", "--temperature", 0).json["completion"] == "It is cold."
