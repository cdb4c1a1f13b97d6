"""`vary` on real architectures and training frameworks. What is right comes from plain runs."""

import copy
import random
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import faults
import pytest
import support
import torch
from catalogue import BLOCKS, CASES, WORDS, gpt2, tokens, transformer
from judging import FalseAlarm, Miss

import detaudit
from detaudit.tensors import contents

PROGRAMS = Path(__file__).parent / "programs"
GRAPH_NETS = ("gcn", "gat", "graphsage", "gin", "graph_unet")  # their first axis has the nodes of one graph
MODELS = [name for name, case in CASES.items() if not case.step]


def beyond_rounding(report):
    findings = (finding for finding in report["findings"] if finding["cause"] != "rounding")
    return [(finding["cause"], module) for finding in findings for module in finding["modules"] or [None]]


def expect(report, text, origins):
    found = beyond_rounding(report)
    if set(found) - set(origins) or (not origins and report["verdict"] not in ("identical", "tolerated")):
        raise FalseAlarm(text)
    if set(origins) - set(found) or (report["verdict"] != "identical" and not report["explained"]):
        raise Miss(text)


def vary(model, inputs, change, **options):
    report = detaudit.run(model, inputs, vary=change, allow="rounding", **options)
    return asdict(report), str(report)


def outputs(model, inputs):
    inputs = copy.deepcopy(inputs)
    with torch.no_grad():
        output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return [tensor for path, tensor in contents(output).tensors if "cache" not in path]


def for_inference(name):
    """In eval mode. Untrained running statistics and score thresholds would leave nothing of the input to compare."""
    model, inputs = CASES[name].build()
    for module in model.eval().modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
        if hasattr(module, "score_thresh"):
            module.score_thresh = 0.0
    outputs(model, inputs)
    return model.eval(), inputs


def change(model, name, how):
    layer = model.get_submodule(name)
    sound = type(layer)
    members = {"forward": lambda *args, **kwargs: how(sound.forward(*args, **kwargs)), "__module__": sound.__module__}
    layer.__class__ = type(sound.__name__, (sound,), members)
    return model


def plant(name, model, inputs, how):
    """A copy with one layer changed, picked by seed among those whose change plain runs show in the outputs."""
    layers = faults.candidates(CASES[name], model, inputs)
    random.Random(f"{faults.SEED} {name}").shuffle(layers)
    sound = outputs(model, inputs)
    for layer in layers:
        changed = change(copy.deepcopy(model), layer, how)
        pairs = zip(sound, outputs(changed, inputs), strict=True)
        if any(a.shape == b.shape and a.numel() and (a - b).abs().max() > 1e-5 * a.abs().max() for a, b in pairs):
            return changed, layer
    raise LookupError(f"no change in any of {len(layers)} layers of {name} shows in its outputs")


@pytest.mark.parametrize("name", MODELS)
def test_a_sample_alone_only_rounds(name):
    model, inputs = for_inference(name)
    report, text = vary(model, inputs, "batch")
    if name in GRAPH_NETS:
        assert report["verdict"] == "inconclusive" and "no batch axis" in report["failure"]["message"], text
    else:
        expect(report, text, [])


@pytest.mark.parametrize("name", [name for name in MODELS if name not in GRAPH_NETS])
def test_a_layer_that_depends_on_its_batch_is_the_only_other_computation(name):
    model, inputs = for_inference(name)
    changed, layer = plant(name, model, inputs, lambda out: out + 0.02 * out.abs().mean())
    expect(*vary(changed, inputs, "batch"), [("computation", layer)])


@pytest.mark.parametrize("name", MODELS)
def test_the_changed_layer_of_a_port_is_the_only_other_computation(name):
    model, inputs = for_inference(name)
    port, layer = plant(name, model, inputs, lambda out: out + 0.02 * out.tanh())
    expect(*vary(model, inputs, port), [("computation", layer)])


def padded_on_the_left(model):
    """The inputs, and whether plain runs give the short sample other scores alone."""
    ids, mask = tokens(), torch.ones(2, 12, dtype=torch.long)
    mask[1, :5] = 0
    together, alone = model(ids, attention_mask=mask).logits[1, 5:], model(ids[1:, 5:]).logits[0]
    return {"input_ids": ids, "attention_mask": mask}, not torch.allclose(together, alone, atol=1e-5)


def test_gpt2_counts_padding_on_the_left_unless_it_is_given_positions():
    torch.manual_seed(0)
    model = gpt2()[0].eval()
    inputs, differs = padded_on_the_left(model)
    report, text = vary(model, inputs, "batch")
    expect(report, text, [("computation", "transformer")])
    assert differs and "`transformer.wpe` (Embedding)" in report["findings"][0]["headline"], text
    positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    expect(*vary(model, {**inputs, "position_ids": positions}, "batch"), [])


def test_llama_does_not_even_beside_a_layer_that_does():
    torch.manual_seed(0)
    model = transformer("LlamaForCausalLM", num_key_value_heads=2, **BLOCKS, **WORDS).eval()
    inputs, differs = padded_on_the_left(model)
    expect(*vary(model, inputs, "batch"), [])
    change(model, "model.layers.1.mlp", lambda out: out - out.mean(1, keepdim=True))
    expect(*vary(model, inputs, "batch"), [("computation", "model.layers.1.mlp")])
    assert not differs


def moments(folder, program, *words):
    command = [sys.executable, PROGRAMS / program, *words]
    done = subprocess.run(command, cwd=folder, env=support.environment(folder), capture_output=True, text=True)
    return re.search(r"moments (\S+)", done.stdout)[1]


@pytest.mark.parametrize(
    ("program", "words", "lost"),
    [
        ("trainer.py", ["unmasked"], None),
        ("trainer.py", [], "other data"),
        ("fit.py", ["steady"], None),
        ("fit.py", [], "torch's generator"),
    ],
)
def test_a_resumed_run_gets_the_answer_of_plain_runs(tmp_path, program, words, lost):
    for name in ("plain", "audited"):
        (tmp_path / name).mkdir()
    whole, resumed = (moments(tmp_path / "plain", program, *words, *more) for more in ([], ["resume"]))
    assert (whole != resumed) == bool(lost), "the program does not resume as this test expects"
    answer = support.detaudit(tmp_path / "audited", "script", "--vary", "args=resume", PROGRAMS / program, *words)
    if answer.report["verdict"] != ("diverged" if lost else "identical"):
        raise (Miss if lost else FalseAlarm)(answer)
    assert {finding["cause"] for finding in answer.findings} == ({"lost-state"} if lost else set()), answer
    assert not lost or any(lost in finding["headline"] for finding in answer.findings), answer
    print(answer.out)
