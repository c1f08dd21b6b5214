"""What a finished run says about itself."""

import itertools
import json
import resource
import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwise.checkpoint.folders import replacing
from shardwise.finetune.data.chat import render
from shardwise.finetune.data.notes import printable
from shardwise.finetune.data.rows import FIRST, ID_BITS, PADDING
from shardwise.finetune.data.tokens import CONTEXT, opening_of
from shardwise.finetune.job import Job
from shardwise.finetune.report import read_rows
from shardwise.finetune.request import ADAPTER_FOLDER, EVALUATIONS_FILE, METRICS_FILE, MODEL_FOLDER, SUMMARY_FILE

TEXT_PROMPT_TOKENS, SHOWN_CHARACTERS = 16, 300


@dataclass
class Effort:
    """Of this start of the run."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0  # of those, what reading batches took

    def add(self, tokens: int, seconds: float, data_seconds: float) -> None:
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        self.seconds, self.data_seconds = self.seconds + seconds, self.data_seconds + data_seconds


def peak_memory(device: str) -> int:
    """In bytes, on the rank that used most. All ranks call this."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.tensor(torch.cuda.max_memory_reserved() if device == "cuda" else resident, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def sample(job: Job, model: Any) -> dict[str, str] | None:
    """The likeliest tokens after a prompt. All ranks call this."""
    if not job.request.sample_tokens:
        return None
    most, tokenizer = job.source.longest_sequence or sys.maxsize, job.source.tokenizer
    prompt = _prompt(job)[-(most - 1) :]
    tokens = torch.tensor([prompt], device=job.device)
    ends = [*np.ravel(model.generation_config.eos_token_id), tokenizer.eos_token_id]
    stops = [int(end) for end in ends if end is not None]
    written = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        num_beams=1,
        no_repeat_ngram_size=0 if job.dataset.has_replies else 3,  # a text's likeliest sequel is often a loop
        max_new_tokens=min(job.request.sample_tokens, most - len(prompt)),
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else None,
    )
    reply = tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)
    return {"prompt": tokenizer.decode(prompt), "reply": reply}


def _prompt(job: Job) -> list[int]:
    """The user's, or else the start of an example, held out if any is."""
    tokenizer, asked, has_replies = job.source.tokenizer, job.request.sample_prompt, job.dataset.has_replies
    if asked and has_replies and tokenizer.chat_template:
        text = render(tokenizer, [{"role": "user", "content": asked}], asks=True)
        return tokenizer(text, add_special_tokens=False)["input_ids"]
    if asked:
        return opening_of(tokenizer) + tokenizer(asked, add_special_tokens=False)["input_ids"]
    (row,) = (job.dataset.held_out or job.dataset.training).read([0])
    if has_replies:
        return (row[: 1 + np.argmin(row[1:] & CONTEXT)] & ID_BITS).tolist()
    rest = itertools.takewhile(lambda token: not token & (FIRST | PADDING), row[1:TEXT_PROMPT_TOKENS])
    return [int(token & ID_BITS) for token in (row[0], *rest)]


def sum_up(job: Job, effort: Effort, peak: int, written: dict[str, str] | None) -> None:
    """For one rank to print and save."""
    losses = {
        "loss": _first_and_last(read_rows(job.out / METRICS_FILE)),
        "held_out_loss": _first_and_last(read_rows(job.out / EVALUATIONS_FILE)),
    }
    speed = round(effort.tokens / effort.seconds) if effort.steps else None
    summary = {**losses, **asdict(effort), "tokens_per_second": speed, "peak_memory_bytes": peak, "sample": written}
    with replacing(job.out / SUMMARY_FILE) as draft:
        draft.write_text(json.dumps({**summary, "notes": job.dataset.notes.lines()}, indent=2) + "\n")

    names = {"loss": "Loss", "held_out_loss": "Held-out loss"}
    shown = {names[key]: f"{ends[0]:.3f} at first, {ends[1]:.3f} at last" for key, ends in losses.items() if ends}
    if speed is not None:
        shown["Speed"] = f"{speed:,} tokens/s, over {effort.steps:,} steps in {effort.seconds:,.1f} s"
    shown["Peak memory"] = f"{peak / 2**30:.2f} GiB {'per GPU' if job.device == 'cuda' else 'resident per rank'}"
    if written:
        prompt = "..." * (len(written["prompt"]) > SHOWN_CHARACTERS) + written["prompt"][-SHOWN_CHARACTERS:]
        shown.update({"Prompt": printable(prompt), "Sample": printable(written["reply"])})
    print(*(f"{name + ':':15}{text}" for name, text in shown.items()), sep="\n")
    print(f"Saved the model in {job.out / MODEL_FOLDER}. To load it:")
    print(f"    model = transformers.AutoModelForCausalLM.from_pretrained({_literal(job, MODEL_FOLDER)})")
    if job.lora:
        print(f"    model = peft.AutoPeftModelForCausalLM.from_pretrained({_literal(job, ADAPTER_FOLDER)})  # unmerged")


def _literal(job: Job, name: str) -> str:
    return repr(str((job.out / name).resolve()))


def _first_and_last(rows: Iterable[dict[str, Any]]) -> list[float] | None:
    losses = (row["loss"] for row in rows if row["loss"] is not None)
    first = next(losses, None)
    return None if first is None else [first, *(deque(losses, maxlen=1) or [first])]
