"""Which text of a conversation is scored, which conversations are refused, and the limits on templates."""

import datetime
import importlib.metadata
import json
import random
import re
from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from executor import InputError
from steps import Chat
from steps.data.sources.source import Corpus
from steps.data.tokens.chat import conversation_in
from steps.data.tokens.chat_replies import ReplyFinder
from steps.data.tokens.chat_shards import _scored_tokens
from steps.data.tokens.earlier_chats import why_outdated
from steps.formats.tokens.chat_template import ChatTemplate
from steps.formats.tokens.template_sandbox import Sandbox
from steps.formats.tokens.tokenizer_files import TokenizerFiles

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + CALLS + "</s>{% endfor %}"
PLAIN += "{% if add_generation_prompt %}assistant:{% endif %}"
PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}, "required": ["place"]}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "Tells the weather", "parameters": PLACE}}
]
# For each template that TRL ships: what it can print besides text, and the tokens at which that model stops.
FAMILIES = {
    "qwen3": ("tools reasoning", "<|im_end|>"),
    "qwen3_5_think": ("tools reasoning", "<|im_end|>"),
    "qwen2_5": ("tools", "<|im_end|>"),
    "llama3_1": ("tools", "<|eot_id|> <|eom_id|>"),
    "gemma3": ("", "<end_of_turn>"),
    "gemma4": ("tools", "<turn|> <|tool_response>"),
    "gptoss": ("tools reasoning", "<|return|> <|call|>"),
    "deepseekv4_1_flash": ("tools reasoning", "<｜end▁of▁sentence｜>"),
    "mistral_medium_3_5": ("tools reasoning", "</s>"),
    "phi4_mini": ("", "<|end|>"),
    "olmo3_instruct": ("tools", "</s>"),
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    function = {"name": "forecast", "arguments": arguments}
    return say("assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])


def template_of(source):
    """Return the template with a tokenizer of bytes, for which all that looks like a control token is special."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(
        ["<s>", "</s>", *sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+(?:\||_of_turn)>", source)))]
    )
    files = TokenizerFiles("tokenizer", json.loads(tokenizer.to_str()), {"bos_token": "<s>", "eos_token": "</s>"})
    return ChatTemplate(files, source), tokenizer


def texts_of(source, messages, **more):
    conversation = conversation_in({"messages": messages, **more}, Chat(), is_parquet=False)
    return ReplyFinder(template_of(source)[0].with_options(conversation.options)).texts(conversation)


def shipped(family):
    try:
        return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("trl, which ships the templates, is not installed")


def scored(source, messages):
    return [each.text[start:end] for each in texts_of(source, messages) for start, end in each.replies]


def random_conversation(chance, features, rounds):
    def text():
        words = ["ice", "user", "assistant", "猫", "naïve", '"so"', "a\nb", "42", "{x}"]
        return " ".join(chance.choices(words, k=chance.randint(1, 4)))

    def reply(message):
        thinks = "reasoning" in features and chance.random() < 0.6
        return message | ({"reasoning_content": text()} if thinks else {}) | {"weight": int(chance.random() < 0.85)}

    tools = TOOLS if "tools" in features and chance.random() < 0.6 else None
    messages = [say("system", text())] if chance.random() < 0.5 else []
    for _ in range(rounds):
        messages.append(say("user", text()))
        for _ in range(chance.randrange(3) if tools else 0):
            messages.append(reply(call({"place": text(), "day": chance.choice([None, 3])})))
            messages.append(say("tool", "RESULT " + text(), name="forecast", tool_call_id="abcdefghi"))
        messages.append(reply(say("assistant", text())))
    return messages, tools


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_scored_span_is_the_reply_that_transformers_renders_last(family, monkeypatch):
    transformers = pytest.importorskip("transformers")
    source = shipped(family)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime.date(2024, 7, 26)))
    features, stops = FAMILIES[family]
    template, tokenizer = template_of(source)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    finder, chance = ReplyFinder(template), random.Random(family)
    for rounds in [*chance.choices([1, 2, 3], k=25), 17]:  # The long one takes the way that is linear, if it can.
        messages, tools = random_conversation(chance, features, rounds)
        given = {"chat_template": source, "tools": tools, "tokenize": False}
        expected = []
        for turn in (turn for turn, message in enumerate(messages) if message.get("weight")):
            prompt = theirs.apply_chat_template(messages[:turn], add_generation_prompt=True, **given)
            whole = theirs.apply_chat_template(messages[: turn + 1], **given)
            lead = prompt
            if family == "gptoss" and not whole.startswith(prompt):  # An answer removes the reasoning of earlier calls.
                plain = [each | {"reasoning_content": None} for each in messages[:turn]]
                lead = theirs.apply_chat_template(plain, add_generation_prompt=True, **given)
            assert whole.startswith(lead)
            reply = re.match(f"(?s).*?({'|'.join(map(re.escape, stops.split()))})", whole[len(lead) :])[0]
            expected.append((prompt, reply))
        found = []
        for text, replies in finder.texts(
            conversation_in({"messages": messages, "tools": tools}, Chat(), is_parquet=False)
        ):
            (encoding,) = template.encode([text])
            marks = [False, *_scored_tokens(encoding.offsets, replies), False]
            edges = [at for at in range(len(marks) - 1) if marks[at] != marks[at + 1]]
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                found.append(
                    tuple(tokenizer.decode(ids, False) for ids in (encoding.ids[:start], encoding.ids[start:end]))
                )
        assert sorted(found) == sorted(expected)
        assert not any("RESULT" in reply for _, reply in found)


def test_a_result_is_not_scored_where_the_template_prints_it_with_its_call_and_demands_that_call():
    source = (
        "{% for m in messages %}{% if m.role != 'tool' %}{{ m.role }}:{{ m.content }}" + CALLS + "</s>"
        "{% if m.tool_calls and loop.nextitem %}{{ loop.nextitem.content }}</s>{% endif %}"
        "{% elif not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}{% endfor %}"
    )
    messages = [say("user", "q"), call({}), say("tool", "wet"), say("assistant", "Rain.")]
    assert scored(source, messages) == ["forecast{}</s>", "Rain.</s>"]


@pytest.mark.parametrize(
    "printing", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
@pytest.mark.parametrize("arguments", [{"place": None}, '{"place": null}'])
def test_arguments_are_quoted_once(printing, arguments):
    source = PLAIN.replace("c.function.arguments | tojson", printing)
    assert scored(source, [say("user", "q"), call(arguments)]) == ['forecast{"place": null}</s>']


@pytest.mark.parametrize("reply", ["{{ m.content }}</s>", "{% generation %}{{ m.content }}</s>{% endgeneration %}"])
def test_a_system_prompt_that_only_a_prompt_shows_is_trained_on_as_it_is_served(reply):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ messages[0].content ~ ' ' if loop.last }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %}" + reply + "{% endif %}{% endfor %}"
    )
    messages = [say("system", "S"), say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]
    assert texts_of(source, messages) == [("[S a]b</s>", [(5, 10)]), ("[a]b</s>[S c]d</s>", [(13, 18)])]


def test_reasoning_that_the_prompt_opens_is_scored_from_there():
    source = PLAIN.replace("%}assistant:", "%}assistant:<think>\n")
    assert scored(source, [say("user", "q"), say("assistant", "<think>why</think>a")]) == ["why</think>a</s>"]


def test_empty_reasoning_that_only_a_prompt_shows_is_trained_on_as_it_is_served():
    source = PLAIN.replace("%}assistant:", "%}assistant:<think></think>")
    ((text, [(start, _)]),) = texts_of(source, [say("user", "q"), say("assistant", "a")])
    assert (text[:start], text[start:]) == ("user:q</s>assistant:<think></think>", "a</s>")


@pytest.mark.parametrize(
    ("change", "last", "message"),
    [
        (("m.content", "m.content.split('</think>')[-1]"), say("assistant", "<think>why</think>a"), "the reasoning"),
        (("", ""), say("assistant", "a", thinking="why"), "the reasoning of message 3"),
        (("in messages", "in messages if m.role != 'system'"), say("assistant", "a"), "message 1, which has the role"),
        ((CALLS, ""), call({}), "the tool call of message 3"),
        (("c.function.arguments | tojson", "1"), call({"place": None}), "the tool call of message 3"),
        (("%}assistant:", "%}assistant:<think>"), say("assistant", "a"), "as it is served"),
        (("</s>", "{{ '</s>' if not m.tool_calls }}"), call({}), "would never stop"),
        (("", ""), call("{oops"), "arguments must be an object"),
        (("", ""), say("assistant", "a", weight=0.5), "weight is 0"),
        (("", ""), say("Assistant", "a"), "know as 'assistant'"),
        (("", ""), say("assistent", "a"), "know as 'assistant'"),
        (("", ""), say("assistant", [{"type": "text", "text": "a"}] * 2), "has 2 parts"),
        (("", ""), say("assistant", [{"type": "image"}]), "only text"),
        (("", ""), say("teacher", "a"), "nothing would be trained on"),
        (("", ""), say("assistant", "a", function_call={"name": "f"}), "must list a message's calls"),
        (("", ""), call({}) | {"tool_responses": [{"response": "wet"}]}, "would be scored"),
    ],
)
def test_what_would_not_be_trained_on_as_it_was_written_is_refused(change, last, message):
    with pytest.raises(InputError, match=message):
        scored(PLAIN.replace(*change), [say("system", "q"), say("user", "q"), last])


def test_a_system_field_and_a_part_of_text_are_read_as_messages():
    messages = [say("system", "S"), say("user", "q"), say("assistant", "a")]
    expected = texts_of(PLAIN, messages)
    assert texts_of(PLAIN, messages[1:], system="S") == texts_of(PLAIN, messages, system="S") == expected
    assert texts_of(PLAIN, [say(m["role"], [{"type": "text", "text": m["content"]}]) for m in messages]) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"system": "other"}, "differs from its system message"),
        ({"system_prompt": 3}, "must be a text"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "does not take 'enable_thinking'"),
        ({"chat_template_kwargs": {"add_generation_prompt": True}}, "does not take"),
        ({"chat_template_kwargs": [1]}, "must be an object"),
    ],
)
def test_a_field_that_would_be_lost_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        texts_of(PLAIN, [say("system", "S"), say("user", "q"), say("assistant", "a")], **fields)


def test_published_templates_follow_a_records_variables():
    question, plain, off = say("user", "q"), say("assistant", "a"), {"enable_thinking": False}
    ((text, _),) = texts_of(shipped("gptoss"), [question, plain], chat_template_kwargs={"reasoning_effort": "high"})
    assert "Reasoning: high" in text
    ((text, [(start, end)]),) = texts_of(shipped("qwen3"), [question, plain], chat_template_kwargs=off)
    assert text[start:end] == "a<|im_end|>"
    with pytest.raises(InputError, match="as it is served"):
        texts_of(shipped("qwen3"), [question, plain | {"reasoning_content": "why"}], chat_template_kwargs=off)


@pytest.mark.parametrize("text", ["End with </think> there.", "<think>why</think>Write </think>"])
def test_a_closing_tag_in_ordinary_text_is_kept_or_refused(text):
    with pytest.raises(InputError, match="for the end of its reasoning"):
        scored(shipped("qwen3"), [say("user", "q"), say("assistant", text)])
    assert text in scored(shipped("qwen3"), [say("user", "q"), say("assistant", text, reasoning_content="")])[0]
    assert scored(PLAIN, [say("user", "q"), say("assistant", text)]) == [f"{text}</s>"]


def test_tools_that_the_template_does_not_show_are_refused():
    with pytest.raises(InputError, match="'forecast', which is one of the record's tools"):
        texts_of(PLAIN, [say("user", "q"), say("assistant", "a")], tools=TOOLS)


def test_a_long_conversation_takes_linear_work_or_meets_a_limit(monkeypatch):
    sizes, render = [], Sandbox.render
    monkeypatch.setattr(
        Sandbox, "render", lambda self, given: sizes.append(len(given["messages"])) or render(self, given)
    )
    messages = [say(("user", "assistant")[turn % 2], str(turn)) for turn in range(1100)]
    assert scored(PLAIN, messages) == [f"{turn}</s>" for turn in range(1, 1100, 2)]
    assert sum(sizes) < 10 * len(messages)
    with pytest.raises(InputError, match="the limit is 1,000 messages"):
        scored(PLAIN.replace("</s>", "{{ '!' if loop.last and m.role != 'user' }}</s>"), messages)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("{{ 9 ** (9 ** 9) % 2 }}", "runs past the limit"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs past the limit"),
        ("{{ 'a'.ljust(10 ** 10) | length }}", "more memory than the limit"),
        ("{{ messages[0].role * 10 ** 7 }}", "prints more than the limit"),
    ],
)
def test_a_template_is_not_run_in_a_plan_and_meets_limits_in_a_step(monkeypatch, start, message):
    monkeypatch.setattr("steps.formats.tokens.template_sandbox.RENDERING_CPU_SECONDS", 0.3 if "runs" in message else 10)
    Chat(template=start + PLAIN).check_config()
    with pytest.raises(InputError, match=message):
        template_of(start + PLAIN)[0].prompt_ids([say("user", "q")])


@pytest.mark.parametrize("start", ["{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", " " * 2**18], ids=["deep", "long"])
def test_a_template_past_the_limits_of_size_is_refused_in_a_plan(start):
    with pytest.raises(InputError, match="limit"):
        Chat(template=start + PLAIN).check_config()


@pytest.mark.parametrize(
    ("extra", "template", "problem"),
    [
        ({}, "{{ messages }}", None),
        ({"weight": 1}, "{{ messages }}", None),
        ({"weight": 0}, "{{ messages }}", "line 2 has a message with 'weight'"),
        ({"role": "gpt"}, "{{ messages }}", "the role 'gpt'"),
        ({"role": "system"}, "{% for m in messages if m.role == 'user' %}{% endfor %}", "the role 'system'"),
        ({"role": "system"}, "{% if loop.last and system_message is defined %}{{ messages }}", "the role 'system'"),
        ({"role": "system"}, "{% if loop.last %}{{ messages }}{% endif %} system", None),
        ({"function_call": {"name": "f"}}, "{{ messages }}", "'function_call'"),
        ({}, "{{ messages[0].content.split('</think>') }}", "reasoning"),
        ({}, "Always think, and show your reasoning. {{ messages }}", None),
    ],
)
def test_an_earlier_releases_cache_is_outdated_only_where_it_may_be_wrong(tmp_path, extra, template, problem):
    plain = {"role": "assistant", "content": "a"}
    (file := tmp_path / "chat.jsonl").write_text(
        "".join(json.dumps({"messages": [each]}) + "\n" for each in (plain, plain | extra))
    )
    why = why_outdated(Corpus((str(file),)), Chat(template=template), str(tmp_path), str(tmp_path))
    assert problem in why if problem else why is None


@pytest.mark.parametrize("field", [{"system": "S"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_an_earlier_releases_cache_is_outdated_if_it_lost_a_field(tmp_path, field):
    (file := tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "q", "completion": "a"} | field))
    assert repr(*field) in why_outdated(Corpus((str(file),)), Chat(template=PLAIN), str(tmp_path), str(tmp_path))
