"""`from_pretrained`, `save_pretrained`, and the deferred tensors behind them."""

import json
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from models import build, tokens
from parity import assert_same_weights, train_both, whole
from ranks import DEVICE, ONE_MODE, on_ranks
from test_auto_shard import tiny_transformer
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise.checkpoint import CheckpointError, save
from shardwise.checkpoint.deferred import Deferred, computed_in_turn, deferred
from shardwise.cli import main

KINDS = {
    "llama": {"tie_word_embeddings": True},  # with buffers that are not saved
    "gpt2": {},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 3},  # whose experts are apart in files, and stacked here
}


def saved(kind, folder, dtype=torch.float32, changes=(), **options):
    if not dist.is_initialized() or dist.get_rank() == 0:
        model = build(tiny_transformer, kind, {**KINDS[kind], **dict(changes)}).to(dtype)
        model.generation_config.max_new_tokens = 3
        with mock.patch("torch.distributed.is_initialized", lambda: False):
            model.save_pretrained(folder, **options)
    if dist.is_initialized():
        dist.barrier()
    return folder


def plainly(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2, modes=ONE_MODE)
def test_a_model_goes_in_trains_and_comes_out(rank, kind, split, tmp_path):
    source = saved(kind, tmp_path / "in", torch.bfloat16, max_shard_size="4KB")
    model, plain = shardwise.from_pretrained(source, tensor_parallel=split), plainly(source)
    assert_same_weights(model, plain)
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    replica = (rank // split, 2 // split)
    train_both(model, plain, lambda net, step, r: net(ids := tokens(10 * step + r), labels=ids).loss, replica=replica)

    shardwise.save_pretrained(model, out := tmp_path / "out")
    assert_same_weights(model, again := plainly(out))
    assert again.generation_config.max_new_tokens == 3 and again.config.architectures == [type(plain).__name__]
    names = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    assert safetensors.torch.load_file(out / "model.safetensors").keys() == names.keys()


class PeakMemory(TorchDispatchMode):
    """Of the tensors that operators make."""

    def __init__(self):
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {DTensor, Deferred} & set(types):
            return NotImplemented  # to see what the subclass does instead
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and not function._schema.returns[0].alias_info:
            self.add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self.add, -result.nbytes)
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@on_ranks(4, modes=ONE_MODE)
def test_no_rank_holds_the_whole_model(rank, tmp_path):
    source = saved("mixtral", tmp_path / "in", torch.bfloat16, {"num_hidden_layers": 12, "intermediate_size": 256})
    with PeakMemory() as loading:
        model = shardwise.from_pretrained(source)
    with PeakMemory() as saving:
        shardwise.save_pretrained(model, tmp_path / "out")
    size = 4 * model.num_parameters()
    assert 0 < loading.peak < 0.5 * size and 0 < saving.peak < 0.3 * size


@on_ranks(2, modes=ONE_MODE)
def test_a_new_head_and_adapters_are_one_devices(rank, tmp_path):
    import peft

    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True))

    source, auto = saved("llama", tmp_path), transformers.AutoModelForSequenceClassification
    torch.manual_seed(rank)
    model = shardwise.from_pretrained(source, auto, num_labels=3, prepare=adapt)
    torch.manual_seed(0)
    plain = adapt(auto.from_pretrained(source, num_labels=3)).to(DEVICE)
    assert_same_weights(model, plain)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in plain.parameters()]


@on_ranks(2, modes=ONE_MODE)
def test_bad_files_and_options_raise_on_all_ranks(rank, tmp_path):
    source = saved("gpt2", tmp_path / "in", max_shard_size="4KB")
    with pytest.raises(ValueError, match="does not take device_map"):
        shardwise.from_pretrained(source, device_map="auto")
    with pytest.raises(RuntimeError, match="change them after the model is sharded"):
        shardwise.from_pretrained(source, prepare=lambda model: model.lm_head.weight.data[0].zero_())
    model = shardwise.from_pretrained(source)
    with pytest.raises(CheckpointError, match="already has weights"):
        shardwise.save_pretrained(model, source)
    index = source / "model.safetensors.index.json"
    for damage, message in [
        (lambda: next(source.glob("*.safetensors")).write_bytes(b"?"), r"\.safetensors is damaged"),
        (lambda: index.write_text('{"weight_map": {"a": "../b"}}'), "points outside"),
        (index.unlink, "no weights in safetensors"),
    ]:
        rank or damage()
        with pytest.raises(CheckpointError, match=message):
            shardwise.from_pretrained(source)


@on_ranks(2, modes=ONE_MODE)
def test_a_full_disk_leaves_the_earlier_weights(rank, tmp_path):
    model, before = shardwise.from_pretrained(saved("gpt2", tmp_path)), sorted(tmp_path.iterdir())
    with (
        mock.patch("os.pwrite", side_effect=[10**6, 10**6, OSError("No space left")]),
        pytest.raises(CheckpointError, match="No space left"),
    ):
        shardwise.save_pretrained(model, tmp_path, dtype=torch.bfloat16)
    dist.barrier()
    assert sorted(tmp_path.iterdir()) == before
    assert_same_weights(model, plainly(tmp_path))
    dist.barrier()
    shardwise.save_pretrained(model, tmp_path, dtype=torch.bfloat16)
    halved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(halved.lm_head.weight.data, whole(model.lm_head.weight).cpu().bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_export_command(kind, tmp_path, capsys):
    source, model = saved(kind, tmp_path / "in"), build(tiny_transformer, kind, KINDS[kind], seed=1)
    save({"model": model, "step": 1}, checkpoint_id=tmp_path / "saved")
    export = ["checkpoint", "export", str(tmp_path / "saved")]
    assert main([*export, str(tmp_path / "bare")]) == 0
    assert_close(safetensors.torch.load_file(tmp_path / "bare/model.safetensors"), dict(model.state_dict()))
    assert main([*export, str(tmp_path / "out"), "--model", str(source)]) == 0
    assert_close(plainly(tmp_path / "out").cpu().state_dict(), model.state_dict(), rtol=0, atol=0)

    other = saved("gpt2" if kind != "gpt2" else "llama", tmp_path / "other")
    for arguments, message in [
        (["bare"], "would be overwritten"),
        (["new", "--key", "step"], "which has 'model', 'step'"),
        (["new", "--model", str(other)], "differ in"),
    ]:
        assert main([*export, str(tmp_path / arguments[0]), *arguments[1:]]) != 0
        assert message in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_what_deferred_tensors_share_is_made_once():
    make = mock.Mock(return_value=(full := torch.arange(12.0).view(3, 4)))
    rows = deferred(make, (3, 4), torch.float32).t().contiguous().double().unbind()
    assert not make.called
    assert_close(list(computed_in_turn(rows)), list(full.t().double()))
    assert make.call_count == 1
