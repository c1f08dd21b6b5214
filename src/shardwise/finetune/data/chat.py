"""A conversation as the model's template writes it, and where the replies are in that."""

from datetime import datetime
from typing import Any

from shardwise.errors import InputError
from shardwise.finetune.data.examples import Chat
from shardwise.finetune.data.files import NOT_TEXT
from shardwise.finetune.data.notes import BadRecord

Span = tuple[int, int]  # of characters
TODAY = datetime(2025, 1, 1)  # some templates write the date, and a run must resume on another day


def render(tokenizer: Any, messages: list[dict[str, Any]], tools: Any = None, asks: bool = False) -> str:
    """With `asks`, it ends where a reply would begin."""
    try:
        return tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=asks, tokenize=False, strftime_now=TODAY.strftime
        )
    except Exception as error:  # a template may raise anything
        raise BadRecord(f"the chat template refuses it ({str(error)[:200]})") from None


def written(chat: Chat, tokenizer: Any) -> list[tuple[str, list[Span]]]:
    """Texts, each with the spans to learn. A reply is what the template adds to the prompt that asks for it.

    There is one text, unless the template rewrites earlier turns, as those that drop old reasoning do. Then each
    reply is learnt after the prompt that it would really have.
    """
    if not tokenizer.chat_template:
        raise InputError(
            f"{chat.place} is a conversation, but the model has no chat template. "
            "Choose an instruction-tuned model, or give a Jinja file with --chat-template."
        )
    if not tokenizer.is_fast:
        raise InputError("This model's tokenizer cannot say where the replies are. Use plain text, or another model.")
    texts: list[tuple[str, list[Span]]] = []
    for index, message in enumerate(chat.messages):
        if index and message["role"] == "assistant" and message.get("weight") != 0:
            text, start = _through_reply(chat, index, tokenizer)
            earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            texts.append((text, [*earlier, (start, len(text))]))
    if not texts:
        raise BadRecord("it has no reply from the assistant to learn")
    if any(NOT_TEXT.search(text) for text, _ in texts):
        raise BadRecord("it has a NUL or half of a surrogate pair, which is not text")
    return texts


def _through_reply(chat: Chat, index: int, tokenizer: Any) -> tuple[str, int]:
    before = chat.messages[:index]
    prompt, text = (
        render(tokenizer, before, chat.tools, True),
        render(tokenizer, chat.messages[: index + 1], chat.tools),
    )
    # They may part within the request for a reply, which can open a block of reasoning.
    start = len(prompt)
    if not text.startswith(prompt):
        start = next((at for at, (one, other) in enumerate(zip(prompt, text, strict=False)) if one != other), len(text))
    for number, message in enumerate(before, 1):
        longest_line = max(message["content"].split("\n"), key=len).strip()  # templates may tidy white space
        if message["role"] in ("system", "user") and text.find(longest_line, 0, start) < 0:
            raise BadRecord(f"the chat template does not write message {number} before the reply; see --chat-template")
    if start == len(text):
        raise BadRecord(f"the chat template leaves out message {index + 1}; see --chat-template")
    return text, start
