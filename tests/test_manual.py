"""The manual against the code: its samples run, and it leaves out no public name, flag or example."""

import os
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
from libraries import sharded
from manual_preludes import PRELUDES
from ranks import DEVICE

import shardwise
from benchmarks import chart
from shardwise.cli import _parser
from shardwise.cli.finetune import request_from
from shardwise.finetune.data.notes import Notes
from shardwise.finetune.data.records import read_records
from shardwise.finetune.request import Request

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
PUBLIC_MODULES = ["checkpoint", "optim", "step", "tensor_parallel", "wrapper", "wrapper.wrap"]
INTEGRATIONS = ["integrations.accelerate", "integrations.lightning", "integrations.transformers"]


def samples(page, *languages):
    """Each one's first line and text. The files that a page includes from examples/ have their own tests."""
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", PAGES[page], re.MULTILINE | re.DOTALL):
        language, text = found.groups()
        if language in languages and not text.startswith("--8<--"):
            if language == "diff":
                text = re.sub(r"^\+ |^-.*", "", text, flags=re.MULTILINE)
            yield PAGES[page].count("\n", 0, found.start(2)) + 1, text


def pages_with(*languages):
    return sorted(page for page in PAGES if any(samples(page, *languages)))


def test_no_sample_escapes_by_its_language():
    found = {name for text in PAGES.values() for name in re.findall(r"^ *```(.*)", text, re.MULTILINE)[::2]}
    assert found <= {"python", "diff", "sh", "console", "toml", "json", "text"}
    assert pages_with("python", "diff") == sorted(PRELUDES)


def run_samples(page, codes, folder):
    names, before = {"__name__": "__main__"}, os.getcwd()
    os.chdir(folder)
    try:
        for line, code in codes:
            names.update(PRELUDES[page].names())
            exec(compile("\n" * (line - 1) + code.replace('"cuda"', repr(DEVICE)), page, "exec"), names)
        return bool(PRELUDES[page].holds(names))
    finally:
        os.chdir(before)


@pytest.mark.parametrize("page", PRELUDES)
def test_python_samples_run(page, tmp_path):
    for library in re.findall(r"^(?:import |from shardwise\.integrations\.)(accelerate|peft)", PAGES[page], re.M):
        pytest.importorskip(library)
    assert all(sharded(run_samples, page, list(samples(page, "python", "diff")), tmp_path, size=PRELUDES[page].ranks))


def parsed(*arguments):
    options = vars(_parser().parse_args(arguments))
    run = options.pop("run")
    return request_from(run.args[0], options) if arguments[0] == "finetune" else options


def test_shell_samples_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    scripts = (text for page in PAGES for _, text in samples(page, "sh", "console"))
    commands = re.findall(r"(?:^|[ /])shardwise (.*)", "".join(scripts).replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert parsed(*shlex.split(command, comments=True)), command


def test_the_sample_of_settings_is_read(tmp_path):
    assert pages_with("toml") == ["finetune.md"]
    ((_, text),) = samples("finetune.md", "toml")
    (tmp_path / "job.toml").write_text(text)
    request = parsed("finetune", "--config", str(tmp_path / "job.toml"), "--out", "run")
    assert request.uses_lora and request.data[0].parent == tmp_path


def test_the_samples_of_records_are_read(tmp_path):
    assert pages_with("json") == ["finetune-data.md"]
    ((_, text),) = samples("finetune-data.md", "json")
    forms, path = [], tmp_path / "data.jsonl"
    for line in text.splitlines():
        path.write_text(line)
        forms += [record.form for record in read_records(path, Request(out=tmp_path), Notes())]
    assert forms == ["text", "pairs", "chat"]


@pytest.mark.parametrize("command", ["finetune", "plan", "doctor", "checkpoint export", "checkpoint convert"])
def test_every_flag_is_described(command, capsys):
    with pytest.raises(SystemExit):
        _parser().parse_args([*command.split(), "--help"])
    flags = set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    text = "".join(text for page, text in PAGES.items() if page.startswith(command.split()[0]))
    assert flags and flags <= set(re.findall(r"--(?:no-)?([\w-]+)", text))


def test_the_api_page_has_every_public_name():
    for library in ("accelerate", "lightning"):
        pytest.importorskip(library)
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^::: (\S+)", PAGES["api.md"], re.MULTILINE)]
    public = {getattr(shardwise, name) for name in dir(shardwise) if name not in PUBLIC_MODULES}
    for module in (pkgutil.resolve_name(f"shardwise.{name}") for name in (*PUBLIC_MODULES, *INTEGRATIONS)):
        public |= {getattr(module, name) for name in module.__all__}
    assert set(listed) == public and len(listed) == len(public)


def test_the_examples_page_has_every_script():
    scripts = (path for path in ROOT.glob("examples/**/*.*") if path.suffix in (".py", ".sh", ".sbatch", ".toml"))
    assert {ROOT / name for name in re.findall(r'--8<-- "(.+)"', PAGES["examples.md"])} == set(scripts)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES["README.md"]))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")}


def test_the_chart_shows_the_present_figures():
    assert (ROOT / "docs/speed.svg").read_text() == chart.draw(PAGES["benchmarks.md"]), "run python -m benchmarks.chart"
