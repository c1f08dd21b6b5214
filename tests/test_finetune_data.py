"""How `shardwise finetune` reads files, marks replies and packs examples."""

import csv
import io
import itertools
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from finetuning import TEXT, tiny_config, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from shardwise.errors import InputError
from shardwise.finetune.data.batches import IGNORED, Batches
from shardwise.finetune.data.examples import Pair, read_examples, texts_in
from shardwise.finetune.data.files import read_pieces
from shardwise.finetune.data.notes import Notes
from shardwise.finetune.data.rows import write_rows
from shardwise.finetune.data.tokens import LENGTH_TYPE, TOKEN_TYPE, Tokens
from shardwise.finetune.dataset import prepare_dataset
from shardwise.finetune.models import NEW_CHAT_TEMPLATE, ModelSource, new_model
from shardwise.finetune.request import Request

PAIRS = [("Où, et quand?", 'Ici; "demain"'), ("007", "=1+1\nnext line")]
CLEAN = 'prompt,completion\n"Où, et quand?","Ici; ""demain"""\n007,"=1+1\nnext line"\n'
SEMICOLONS = 'prompt;completion\nOù, et quand?;"Ici; ""demain"""\n007;"=1+1\nnext line"\n'


def turns(*contents):
    return [{"role": ["user", "assistant"][turn % 2], "content": content} for turn, content in enumerate(contents)]


def read(path, **flags):
    notes = Notes(flags.get("bad_records") == "skip")
    return list(read_examples([path], Request(out=Path("run"), **flags), notes)), notes.lines()


def pairs_in(path, **flags):
    return [(each.prompt, each.completion) for each in read(path, **flags)[0]]


@pytest.fixture(scope="module")
def tokenizer():
    return new_model([TEXT]).tokenizer


@pytest.fixture
def learn(tmp_path, tokenizer):
    """Gives each example as text, with what is learnt in brackets, and the notes."""

    def learn(records, template=NEW_CHAT_TEMPLATE, **flags):
        tokenizer.chat_template = template
        source = ModelSource("tiny", tiny_config("llama", vocab_size=len(tokenizer)), tokenizer)
        request = Request(
            out=tmp_path / "run", data=(write_jsonl(tmp_path / "a.jsonl", records),), packing="off", **flags
        )
        dataset, shown = prepare_dataset(request, source, tmp_path), []
        for batch in Batches(dataset.training, 1, 0).in_order():
            tokens, targets, _ = batch.arrays()[:, 0, : batch.token_count]
            runs = itertools.groupby(zip(tokens, [IGNORED, *targets], strict=False), lambda pair: pair[1] != IGNORED)
            texts = ((learnt, tokenizer.decode([token for token, _ in run])) for learnt, run in runs)
            shown.append("".join(f"[{text}]" if learnt else text for learnt, text in texts))
        return shown, dataset.notes.lines()

    return learn


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.csv", CLEAN, {}),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("a.csv", CLEAN.replace("\n", "\r"), {}),
        ("a.csv", SEMICOLONS, {}),
        ("a.csv", "sep=;\n" + SEMICOLONS, {}),
        ("a.tsv", SEMICOLONS.replace(';"', '\t"').replace("t;c", "t\tc"), {}),
        ("a.csv", SEMICOLONS.replace(';"', ':"').replace("t;c", "t:c"), {"separator": ":"}),
        ("a.csv", CLEAN.replace("prompt,completion", " Question ,ANSWER"), {}),
        ("a.csv", CLEAN.replace(',"', ', "').replace("t,c", "t, c"), {}),
        ("a.csv", "Text\nExported 1 May, by Ann\n,\n" + CLEAN.replace("007", ",\n\n007") + ",,\n", {}),
        ("a.csv", CLEAN.replace("007", "\ufeffprompt,completion\n007"), {}),
        (
            "a.csv",
            CLEAN.replace("prompt,completion", "Mein Text,B"),
            {"prompt_column": ["mein_text"], "completion_column": "b"},
        ),
        ("a.csv", CLEAN, {"encoding": "utf-16"}),
        ("a.csv", CLEAN, {"encoding": "cp1252"}),
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"Prompt": a, "Response": b}) for a, b in PAIRS), {}),
        ("a.json", json.dumps([{"instruction": a, "input": "", "output": b} for a, b in PAIRS], indent=2), {}),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, text, flags):
    (path := tmp_path / name).write_bytes(text.encode(flags.get("encoding", "utf-8")))
    assert pairs_in(path, **flags) == PAIRS


CELLS = st.text(st.sampled_from("ab é,;|\t\"'\\\n\u2028"), max_size=8).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_every_format_gives_back_what_was_written(tmp_path_factory, pairs, separator):
    folder, records = tmp_path_factory.mktemp("formats"), [{"prompt": a, "completion": b} for a, b in pairs]
    csv.writer(table := io.StringIO(), delimiter=separator).writerows([("prompt", "completion"), *pairs])
    (folder / "a.csv").write_bytes(table.getvalue().encode())
    (folder / "b.jsonl").write_text("\n".join(json.dumps(record, ensure_ascii=False) for record in records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "c.parquet")
    assert pairs_in(folder) == pairs * 3


GOOD = '{"prompt": "a", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("name", "text", "complaint", "can_skip"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "a",\n', "a.jsonl line 3: it is not JSON", True),
        ("a.jsonl", GOOD + '{"prompt": "a"}', "line 2: its keys, 'prompt', do not fit", True),
        ("a.jsonl", GOOD + '{"text": "a"}', "line 2: it holds text, and the first record pairs", True),
        ("a.jsonl", GOOD + '{"prompt": "a", "completion": null}', "line 2: 'completion' is empty", True),
        ("a.jsonl", GOOD + '{"prompt": "a", "completion": NaN}', "line 2: 'completion' is NaN", True),
        ("a.jsonl", GOOD + '{"prompt": {}, "completion": "b"}', "line 2: 'prompt' is a dict", True),
        ("a.jsonl", GOOD + '{"prompt": "\\ud83d", "completion": "b"}', "line 2: 'prompt' has a NUL or half", True),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: a key is repeated", True),
        ("a.jsonl", GOOD + "[1]", "line 2: it is not an object", True),
        ("a.jsonl", GOOD + "[" * 60 + "]" * 60, "line 2: it is nested more than 50", True),
        pytest.param("a.jsonl", GOOD + "[" * 10**5, "line 2: it is nested more than 50", True, id="deep"),
        ("a.jsonl", GOOD + '{"prompt": "caf\udce9"}', "line 2 is not UTF-8 text.*--encoding", False),
        ("a.jsonl", '{"messages": [{"role": "boss", "content": "a"}]}', "message 1 has the role 'boss'", False),
        ("a.csv", 'Title\nprompt,completion\n"a\na",b\na,b,c\n', "a.csv line 5: it has 3 cells under 2", True),
        ("a.csv", "prompt,completion\na,b\nTotal\n", "line 3: 'completion' is empty", True),
        ("a.csv", 'prompt,completion\na,b\n"a,b\na,b\n', "line 3 has a quote that is not closed", False),
        ("a.csv", "question,answer,response\na,b,c\n", "'answer', 'response'. Choose with --completion-column", False),
        ("a.csv", "text,prompt,completion\na,b,c\n", "as text or as pairs. Choose with --text-column", False),
        ("a.csv", "Title\nde;en\nInhalt;content\na;b\n", "line 2: the columns are 'de', 'en'. Name those", False),
        ("a.parquet", "text", "cannot be read as Parquet", False),
        ("a.xlsx", "text", "Save the sheet as CSV", False),
    ],
)
def test_bad_data_is_named_by_file_and_line(tmp_path, name, text, complaint, can_skip):
    (path := tmp_path / name).write_text(text, errors="surrogateescape")
    with pytest.raises(InputError, match=complaint):
        read(path)
    if can_skip:
        examples, notes = read(path, bad_records="skip")
        assert [each.completion for each in examples] == ["b"] and complaint in notes[-1]


def test_all_that_is_left_out_is_told(tmp_path):
    (tmp_path / "a.tsv").write_text('My list\nid\tinstruction\tinput\toutput\n1\t"Add" these\t1, 2\t3\n')
    (tmp_path / "photo.png").touch()
    (tmp_path / "b.csv").write_text("text\n")
    examples, notes = read(tmp_path, quotes=False)
    assert examples == [Pair(f"{tmp_path}/a.tsv line 3", '"Add" these\n\n1, 2', "3")]
    assert [line.replace(f"{tmp_path}/", "") for line in notes] == [
        "Not read, being of no known kind: photo.png",
        "Columns not used: 'id' in a.tsv",
        "Not read, being above the header: a.tsv line 1",
        "Nothing to learn in: b.csv",
    ]


def test_evaluating_on_a_file_that_is_trained_on_is_told(learn, tmp_path):
    (note,) = learn([{"text": "a b"}], eval_data=(tmp_path / "a.jsonl",))[1]
    assert "Not held out" in note


def test_a_folder_is_read_in_order_without_the_run_inside_it(tmp_path):
    for name in ("b.txt", "a/z.md", "run/metrics.jsonl", ".git/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a/circle").symlink_to(tmp_path)
    assert list(texts_in(read_examples([tmp_path], Request(out=tmp_path / "run"), Notes()))) == ["b.txt", "a/z.md"]


def test_a_text_from_windows_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "windows.txt").write_text(TEXT * 20, encoding="utf-8-sig", newline="\r\n")
    pieces = list(read_pieces(path, "utf-8"))
    assert "".join(pieces) == TEXT * 20 and len(pieces) > 1 and all(piece.endswith("\n") for piece in pieces)


def test_conversations_read_alike_from_every_format(tmp_path):
    messages = turns("Hi", "Hello")
    shared = [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": [{"type": "text", "text": "Hello"}]}]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}, {"conversations": shared}])
    with (tmp_path / "b.csv").open("w") as file:
        csv.writer(file).writerows([["Messages"], [json.dumps(messages)]])
    padded = [{**message, "name": None} for message in messages]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": padded}]), tmp_path / "c.parquet")
    assert [example.messages for example in read(tmp_path)[0]] == [messages] * 4


def test_only_replies_and_completions_are_learnt(learn):
    chat = [{"role": "system", "content": "Be kind"}, *turns("Hi", "Hé", "Hi", "Hi", "Bye")]
    start = "system:\nBe kind<|end|>user:\nHi<|end|>assistant:\n"
    assert learn([{"messages": chat}])[0] == [f"{start}[Hé<|end|>]user:\nHi<|end|>assistant:\n[Hi<|end|>]"]
    only_last = [f"{start}Hé<|end|>user:\nHi<|end|>assistant:\n[Hi<|end|>]"]
    assert learn([{"prompt": chat[:4], "completion": chat[4:5]}])[0] == only_last
    pair = {"prompt": "Lic", "completion": "ense"}
    assert learn([pair])[0] == ["user:\nLic<|end|>assistant:\n[ense<|end|>]"]
    assert learn([pair], template=None)[0] == ["Lic[ense<|end|>]"]
    assert learn([{"text": "a Work"}, {"text": "a b"}])[0] == ["a[ Work<|end|>]", "a[ b<|end|>]"]


def test_a_template_that_rewrites_earlier_turns_gives_each_reply_its_real_prompt(learn):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' and loop.last %}?{% endif %}"
        "{{ m.content + eos_token }}{% endfor %}{% if add_generation_prompt %}a:?{% endif %}"
    )
    assert learn([{"messages": turns("A", "B", "C", "D")}], template)[0] == [
        "u:A<|end|>a:?[B<|end|>]",
        "u:A<|end|>a:B<|end|>u:C<|end|>a:?[D<|end|>]",
    ]


@pytest.mark.parametrize(
    ("messages", "template", "complaint"),
    [
        (turns("Hi"), NEW_CHAT_TEMPLATE, "line 1: it has no reply"),
        (turns("Hi", "Ho"), None, "no chat template.*--chat-template"),
        (turns("Hi", "Ho"), "{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        (turns("Hi", "Ho"), "{{ messages[-1].content }}", "does not write message 1"),
    ],
)
def test_a_conversation_that_cannot_be_learnt_is_refused(learn, messages, template, complaint):
    with pytest.raises(InputError, match=complaint):
        learn([{"messages": messages}], template)


def test_a_long_example_is_cut_or_skipped_only_when_asked(learn):
    records = [{"prompt": a, "completion": b} for a, b in [("a", " a" * 200), (" a" * 9, " b"), ("a", " b")]]
    assert learn(records, None)[0][0] == f"a[{' a' * 200}<|end|>]"
    with pytest.raises(InputError, match=r"line 1 has 202 tokens, but a sequence holds 4. In all 2 .*--too-long"):
        learn(records, None, sequence_length=4)
    shown, (cut, skipped) = learn(records, None, sequence_length=4, too_long="cut")
    assert shown == ["a[ a a a]", "a[ b<|end|>]"] and "Cut to 4" in cut and "line 1" in cut and "line 2" in skipped
    assert learn(records, None, sequence_length=4, too_long="skip")[0] == ["a[ b<|end|>]"]


@given(
    lengths=st.lists(st.integers(2, 50), min_size=2, max_size=20),
    length=st.integers(2, 30),
    packs=st.booleans(),
    holdout=st.sampled_from([0, 0.01, 0.3]),
    size=st.integers(1, 9),
)
def test_each_token_is_predicted_once_from_its_own_example(tmp_path_factory, lengths, length, packs, holdout, size):
    tokens, firsts = Tokens(tmp_path_factory.mktemp("rows") / "tokens"), {0, *itertools.accumulate(lengths)}
    np.arange(sum(lengths), dtype=TOKEN_TYPE).tofile(tokens.path)
    np.array(lengths, LENGTH_TYPE).tofile(tokens.lengths_path)
    training, held = write_rows(tokens, length, packs=packs, holdout=holdout)
    pieces = training.piece_count + held.piece_count
    assert held.piece_count == (max(round(pieces * holdout), 1) if holdout else 0) and (packs or not held.is_packed)

    predicted = Counter()
    for batch in (batch for rows in (training, held) for batch in Batches(rows, size, 0).in_order()):
        ids, targets, positions = batch.arrays()
        learnt = targets != IGNORED
        assert (targets == ids + 1)[learnt].all() and batch.predicted_count == learnt.sum()
        for token, position in zip(ids[learnt], positions[learnt], strict=True):
            assert position == (token - max(first for first in firsts if first <= token)) % (length - 1)
        predicted.update(targets[learnt].tolist())
    assert predicted == Counter(set(range(sum(lengths))) - firsts)

    batches = Batches(training, size, seed=0)
    run = [batch.rows.tolist() for batch in itertools.islice(batches.after(0), batches.steps_per_pass + 3)]
    assert sorted(sum(run, [])[: training.count]) == sorted(training.read(range(training.count)).tolist())  # noqa: RUF017
    assert next(batches.after(len(run) - 1)).rows.tolist() == run[-1]


def test_memory_does_not_grow_with_the_file(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("shardwise.finetune.data.rows.PIECES_AT_ONCE", 256)
    source, peaks = ModelSource("tiny", tiny_config("llama", vocab_size=len(tokenizer)), tokenizer), []
    for count in (600, 6000):
        path = write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT[at : at + 200]} for at in range(count)])
        tracemalloc.start()
        dataset = prepare_dataset(Request(out=tmp_path / "run", data=(path,)), source, tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert dataset.tokens.example_count == count and dataset.is_packed
    assert peaks[1] < peaks[0] * 1.3
