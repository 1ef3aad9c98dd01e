"""Tiny random models with a tokenizer of single characters, so that every answer is several."""

import json
import string
import types

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import atrpp_jax
from atrpp_jax.interventions.signature.measurement import as_pairs
from atrpp_jax.pretrained.language_model import LanguageModel
from atrpp_jax.pretrained.patching import patcher
from atrpp_jax.running.pretrained_trials import score_tasks
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.storage import absolute
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.wording import Wording
from experiments.pretrained import with_fewer_examples
from tests import builders
from tests.commands import contents, results, run

CHARACTERS = {character: number for number, character in enumerate(string.printable)}
SIZES = {"vocab_size": len(CHARACTERS), "hidden_size": 16, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.3}
FOUR_BLOCKS = {
    **SIZES,
    **ATTENTION,
    "num_hidden_layers": 4,
    "intermediate_size": 16,
    "num_key_value_heads": 2,
}
ZAMBA = {**FOUR_BLOCKS, "mamba_d_state": 4, "use_mamba_kernels": False}
GEMMA = {
    **FOUR_BLOCKS,
    "head_dim": 8,
    "vocab_size_per_layer_input": len(CHARACTERS),
    "hidden_size_per_layer_input": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CONFIGS = {
    "zamba": transformers.ZambaConfig(**ZAMBA, attn_layer_period=2, attn_layer_offset=0),
    "zamba2": transformers.Zamba2Config(
        **ZAMBA, layers_block_type=["mamba", "hybrid"] * 2, n_mamba_heads=2, chunk_size=16
    ),
    "gemma4": transformers.Gemma4TextConfig(**GEMMA, global_head_dim=8),
    "gemma3n": transformers.Gemma3nTextConfig(
        **GEMMA, laurel_rank=2, activation_sparsity_pattern=[0.0] * 4
    ),
    "mpt": transformers.MptConfig(**SIZES, n_heads=2, max_seq_len=8),
    "gpt2": transformers.GPT2Config(**SIZES, **ATTENTION, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**SIZES, **ATTENTION, intermediate_size=16),
    "mamba": transformers.MambaConfig(**SIZES, state_size=4, initializer_range=0.3),
    "bert": transformers.BertConfig(**SIZES, **ATTENTION, intermediate_size=16),
}
RECALL = {"name": "recall", "pairs": 2, "num_keys": 12, "num_values": 23}


def save(network, tokenizer, folder):
    network.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return str(folder)


def saved(name, folder):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(CONFIGS[name])
    return save(network, tokenizers.Tokenizer(tokenizers.models.BPE(CHARACTERS, [])), folder)


@torch.inference_mode()
def by_the_chain_rule(network, prompt, answers):
    """One call for each character, and then shares among the answers."""
    scores = np.zeros(len(answers))
    for number, answer in enumerate(answers):
        for end, character in enumerate(answer):
            ids = torch.tensor([[CHARACTERS[c] for c in prompt + answer[:end]]])
            scores[number] += network(ids).logits[0, -1].log_softmax(0)[CHARACTERS[character]]
    return scores - np.logaddexp.reduce(scores)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba"])
def test_an_answer_of_several_tokens_gets_the_product_of_their_probabilities(name, tmp_path):
    model, task = LanguageModel(saved(name, tmp_path)), builders.task(**RECALL)
    prompts = model.prompts(Wording(task, "symbols"), "Go:")
    names = task.token_names()
    row = np.array([names.index(n) for n in ["K:3", "V:21", "K:10", "V:2", "EOS", "K:3"]])
    logits = model.logits(prompts, row, np.array([2, 5]))
    answers = [f" V:{value:02}" for value in range(23)]
    texts = ["Go: K:03 V:21 K:10", "Go: K:03 V:21 K:10 V:02 EOS K:03"]
    for found, text in zip(logits, texts, strict=True):
        wanted = by_the_chain_rule(model.network, text, answers)
        np.testing.assert_allclose(found - np.logaddexp.reduce(found), wanted, atol=1e-3)
        assert wanted.std() > 0.1


@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba"])
def test_a_patch_of_the_first_input_equals_a_change_of_the_text(name, tmp_path):
    model, task = LanguageModel(saved(name, tmp_path)), builders.task(**RECALL)
    wording = Wording(task, "words")
    pairs = as_pairs(draw_pairs(task, "test", "referent_document", 0, 0, 2))
    masks = np.broadcast_to(np.vstack([np.eye(6), np.ones(6), np.zeros(6)]) > 0, (2, 8, 6))
    found = patcher(model.network, model.prompts(wording, ""), print).patch(pairs, "", masks)
    for row, (clean, corrupted, _, answer) in enumerate(zip(*pairs, strict=True)):
        for number in (0, 1, 2):
            text = "".join(wording.pieces(np.where(masks[row, number], clean, corrupted)))
            wanted = by_the_chain_rule(model.network, text, wording.answers)[answer]
            assert found.patched[row, 0, number] == pytest.approx(wanted, abs=1e-3)
    assert (found.patched[:, :, 7] == found.corrupted[:, None]).all()
    np.testing.assert_allclose(found.patched[:, :, 6].T, [found.clean] * 2, atol=1e-4)
    assert (found.patched[:, 1, 1] != found.corrupted).all()  # A value has read its edited key.


def patched_by_hand(network, clean, corrupted, chosen, layer):
    """A network that reads the chosen characters of `clean`, with its blocks up to `layer` held.

    So all else that it makes of a token, such as a second embedding, is from that token's version.
    """
    blocks = network.model.layers[: layer + 1]

    def call(ids, on_input):
        hooks = [block.register_forward_pre_hook(on_input) for block in blocks]
        logits = network(ids, use_cache=False).logits
        for hook in hooks:
            hook.remove()
        return logits

    def run(ids):
        streams = []
        for text in (clean, corrupted):
            own = torch.tensor([[CHARACTERS[c] for c in text]])
            own = torch.cat([own, ids[:, len(text) :]], 1)
            call(own, lambda _, inputs: streams.append(inputs[0].clone()))
        where = torch.tensor(chosen + chosen[-1:] * (ids.shape[1] - len(chosen)))[:, None]
        held = map(torch.where, [where] * len(blocks), streams, streams[len(blocks) :])
        return types.SimpleNamespace(logits=call(ids, lambda _, inputs: (next(held), *inputs[1:])))

    return run


@pytest.mark.parametrize("name", ["zamba", "zamba2", "gemma4", "gemma3n"])
def test_a_patch_covers_all_that_later_blocks_are_told_of_a_token(name, tmp_path):
    model = LanguageModel(saved(name, tmp_path))
    task = builders.task("recall", pairs=2, num_keys=4, num_values=3)
    wording = Wording(task, "symbols")
    pairs = as_pairs(draw_pairs(task, "test", "referent_document", 0, 0, 1))
    masks = np.array([[[1, 1, 1, 1, 1, 1], [1, 0, 0, 1, 0, 0], [0, 1, 1, 0, 0, 1]]], bool)
    found = patcher(model.network, model.prompts(wording, ""), print).patch(pairs, "", masks)
    assert abs(found.clean - found.corrupted) > 1e-3
    np.testing.assert_allclose(found.patched[0, :, 0], found.clean[0], atol=2e-5)

    (clean,), (corrupted,), _, (answer,) = pairs
    texts = ["".join(wording.pieces(tokens)) for tokens in (clean, corrupted)]
    for number, layer in ((1, 0), (1, 2), (2, 1), (2, 3)):
        mask = masks[0, number]
        pieces = wording.pieces(np.where(mask, clean, corrupted))
        chosen = np.repeat(mask, list(map(len, pieces))).tolist()
        network = patched_by_hand(model.network, *texts, chosen, layer)
        wanted = by_the_chain_rule(network, "".join(pieces), wording.answers)[answer]
        assert found.patched[0, layer, number] == pytest.approx(wanted, abs=1e-4)


def with_a_path_around_the_blocks(network):
    """It adds the first few embeddings to the last block's output."""
    seen = []
    network.transformer.wte.register_forward_hook(
        lambda _, __, x: seen.append(x[:, :5].cumsum(1).mean(1))
    )
    network.transformer.ln_f.register_forward_pre_hook(lambda _, x: x[0] + seen[-1][:, None])
    return network


def test_a_model_that_a_patch_of_every_token_does_not_restore_is_refused(tmp_path):
    model, task = LanguageModel(saved("gpt2", tmp_path)), builders.task(**RECALL)
    network = with_a_path_around_the_blocks(model.network)
    patch = patcher(network, model.prompts(Wording(task, "symbols"), ""), print).patch
    pairs = as_pairs(draw_pairs(task, "test", "referent_document", 0, 0, 2))
    with pytest.raises(atrpp_jax.InputError, match=r"every token at block 0.*signature.pairs=0"):
        patch(pairs, "", np.zeros((2, 1, 6), bool))


def score(folder, workdir):
    """The log-loss on `test` of each trial in the workdir, after scoring the folder's model."""
    trials = resolve({"task": {"name": "flipflop", "length": 8}, "eval": {"examples": 4}})
    score_tasks(LanguageModel(str(folder)), trials, absolute(workdir), "symbols", 0)
    return atrpp_jax.load(workdir).table.query("split == 'test'")["log_loss"].tolist()


def editing(name, **fields):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))

    return edit


def filling_a_weight(value):
    def edit(folder):
        network = transformers.AutoModelForCausalLM.from_pretrained(folder)
        network.transformer.h[0].mlp.c_fc.weight.data[0] = value
        network.save_pretrained(folder)

    return edit


def cutting_the_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:9000])


@pytest.mark.parametrize(
    "edit",
    [
        editing("config.json", activation_function="relu"),
        editing(
            "tokenizer.json", normalizer={"type": "Strip", "strip_left": True, "strip_right": True}
        ),
        editing("tokenizer_config.json", bos_token="#"),
        filling_a_weight(1.0),
    ],
    ids=["config", "normalizer", "start token", "weights"],
)
def test_an_edit_to_the_folder_is_scored_afresh(edit, tmp_path):
    saved("gpt2", model := tmp_path / "model")
    (before,) = score(model, tmp_path / "run")
    edit(model)
    (fresh,) = score(model, tmp_path / "fresh")
    assert fresh != before and sorted(score(model, tmp_path / "run")) == sorted([before, fresh])


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("gpt2", filling_a_weight(np.nan), "outputs are NaN"),
        ("gpt2", editing("config.json", n_embd=32), "has the shape"),
        ("gpt2", editing("config.json", n_layer=1), "no place for its transformer.h.1"),
        ("gpt2", editing("config.json", n_layer=3), "lacks transformer.h.2"),
        ("gpt2", cutting_the_weights, "cannot be opened"),
        ("gpt2", lambda folder: (folder / "config.json").write_text("[" * 10**5), "be opened"),
        ("gpt2", editing("tokenizer_config.json", bos_token="<start>"), "only 100 embeddings"),
        ("gpt2", editing("tokenizer_config.json", unk_token="w"), "does not know"),
        ("mpt", print, "at most 8 tokens"),
    ],
)
def test_an_unfit_folder_is_refused_and_nothing_is_stored(name, spoil, cause, tmp_path):
    saved(name, tmp_path / "model")
    spoil(tmp_path / "model")
    with pytest.raises(atrpp_jax.InputError, match=cause):
        score(tmp_path / "model", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_configs_counts_are_lowered_aloud_and_never_raised(capsys):
    counts = {"eval": {"examples": 99, "sparse_examples": 500}, "signature": {"pairs": 0}}
    trials = resolve({"task": {"name": "flipflop"}, **counts})
    (trial,) = with_fewer_examples(trials, ["eval.examples"])
    assert (trial.eval.examples, trial.eval.sparse_examples, trial.signature.pairs) == (99, 99, 0)
    assert "--config.eval.sparse_examples=500" in capsys.readouterr().err


def test_an_encoder_and_an_unknown_device_are_refused(tmp_path):
    with pytest.raises(atrpp_jax.InputError, match="no such device"):
        LanguageModel("any", "gpu")
    with pytest.raises(atrpp_jax.InputError, match="sees later tokens"):
        _ = LanguageModel(saved("bert", tmp_path)).network


def test_a_prompt_past_the_context_is_refused_before_anything_is_stored(tmp_path):
    flags = [f"--model={saved('gpt2', tmp_path / 'model')}", f"--workdir={tmp_path / 'run'}"]
    done = run("experiments.pretrained", "--config=flipflop", *flags, code=2)
    assert "prompt.length=1023" in done.stderr and "at most 256 tokens" in done.stderr
    assert not (tmp_path / "run").exists()


def trained_on_recall(task, folder):
    """A small GPT-2 whose tokens are the task's own."""
    words = {name: number for number, name in enumerate(task.token_names())}
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": len(words)}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, **no_dropout, initializer_range=0.15)
    network = transformers.GPT2LMHeadModel(config)
    optimizer, rows = torch.optim.Adam(network.parameters(), 3e-3), task.examples("train", 1, 512)
    tokens, targets = (torch.tensor(x, dtype=torch.long) for x in (rows.tokens, rows.targets[:, 0]))
    for _ in range(400):
        chosen = torch.randint(512, (64,))
        optimizer.zero_grad()
        logits = network(tokens[chosen]).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, targets[chosen]).backward()
        optimizer.step()
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "EOS"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return save(network, plain, folder)


def test_a_model_that_solves_a_task_gets_an_anchor_score_in_the_usual_report(tmp_path):
    task = builders.task("recall", pairs=2, num_keys=4, num_values=4)
    flags = [f"--model={trained_on_recall(task, tmp_path / 'model')}", "--config=recall"]
    flags += [f"--config.task.{field}" for field in ("pairs=2", "num_keys=4", "num_values=4")]
    run("experiments.pretrained", *flags, f"--workdir={tmp_path}")
    (test,) = (row for row in results(tmp_path) if row["split"] == "test")
    assert test["solved"] == "True" and int(test["pairs_kept"]) >= 16
    assert -0.1 < float(test["anchor_low"]) <= float(test["anchor_score"]) < 1.1
    assert "no certificate" in (tmp_path / "report.html").read_text()
    before = contents(tmp_path / "trials")
    run("experiments.pretrained", *flags, f"--workdir={tmp_path}")
    assert contents(tmp_path / "trials") == before

    # If it cannot be patched its scores are kept, and it is refused each time.
    model = LanguageModel(str(tmp_path / "model"))
    with_a_path_around_the_blocks(model.network)
    trials = resolve({"task": task.config.as_dict(), "eval": {"examples": 64}})
    for _ in range(2):
        with pytest.raises(atrpp_jax.InputError, match="cannot be patched"):
            score_tasks(model, trials, absolute(tmp_path / "other"), "symbols", 0)
    assert (
        atrpp_jax.load(tmp_path / "other").table.query("split == 'test'")["accuracy"].item() > 0.9
    )


def test_a_model_from_the_hub_gets_the_errors_of_a_plain_loop(tmp_path):
    name, sizes = "distilbert/distilgpt2", ["--config.task.length=12", "--config.eval.examples=8"]
    flags = [f"--model={name}", "--config=flipflop", "--form=words", "--config.signature.pairs=0"]
    run("experiments.pretrained", *flags, *sizes, f"--workdir={tmp_path}")
    (found,) = (row for row in results(tmp_path) if row["split"] == "dense")

    network = transformers.AutoModelForCausalLM.from_pretrained(name)
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    task, losses = builders.task("flipflop", length=12), []
    for tokens in task.examples("dense", 0, 8).tokens:
        pieces = Wording(task, "words").pieces(tokens)
        for at in (at for at, piece in enumerate(pieces) if piece == " Now the light is"):
            ids = torch.tensor([encode("<|endoftext|>" + "".join(pieces[: at + 1]))])
            logits = network(ids).logits[0, -1, encode(" off on")]
            losses.append(-logits.log_softmax(0)[tokens[at + 1]].item())
    assert (int(found["count"]), int(found["errors"])) == (len(losses), sum(losses > np.log(2)))
    assert float(found["log_loss"]) == pytest.approx(np.mean(losses), abs=1e-3)
