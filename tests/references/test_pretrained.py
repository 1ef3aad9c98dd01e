"""Tiny random models with a tokenizer of single characters, so that every answer is several."""

import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import atrpp_jax
from atrpp_jax.interventions.measurement import as_pairs
from atrpp_jax.pretrained.language_model import LanguageModel
from atrpp_jax.pretrained.patching import patcher
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.wording import Wording
from tests import builders
from tests.commands import contents, results, run

CHARACTERS = {character: number for number, character in enumerate(string.printable)}
SIZES = {"vocab_size": len(CHARACTERS), "hidden_size": 16, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.3}
CONFIGS = {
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
    np.testing.assert_allclose(found.patched[:, 0, 6], found.clean, atol=1e-4)
    assert (found.patched[:, 1, 1] != found.corrupted).all()  # A value has read its edited key.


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
