import hashlib
import json
import runpy
import shutil
import string

import pytest
import torch
import transformers
from tokenizers import models

from rlkernels._files.errors import InputError
from rlkernels.serving import BadRequest, EndpointHandler
from tests.serving import support
from tests.serving.support import LABELS, REQUEST, VERSION_1, byte_ids, edit_json, untimed

PREMISE = "Fire is covered.\n\nIt burnt."
IDS = [0, *byte_ids(PREMISE), 2, *byte_ids("We pay."), 2]


def ids_seen(folder, **fields):
    seen = []
    handler = EndpointHandler(folder, labels=LABELS, logits_fn=lambda r: seen.extend(r["input_ids"]) or [0, 0, 0])
    handler({**REQUEST, **fields})
    return seen


def test_reply_of_a_one_line_handler(folder):
    (folder / "handler.py").write_text("from rlkernels.serving import EndpointHandler\n")
    reply = runpy.run_path(str(folder / "handler.py"))["EndpointHandler"](str(folder))({"inputs": REQUEST})
    assert json.loads(json.dumps(reply, allow_nan=False)) == reply
    assert reply.pop("timing_ms")["model"] > 0
    assert "uncalibrated" in reply.pop("warning")
    expected = support.classifier()(torch.tensor([IDS])).logits[0]
    logits, top = torch.tensor(reply["logits"], dtype=torch.float64), LABELS[expected.argmax()]
    assert reply == {
        "model": str(folder),
        "weights_sha256": hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest(),
        "logits": pytest.approx(expected.tolist(), abs=1e-4),
        "probabilities": dict(zip(LABELS, logits.softmax(0).tolist(), strict=True)),
        "prediction_set": [top],
        "status": top,
        "raw_label": top,
        "fallback_used": False,
        "calibrated": False,
        "usage": {"input_tokens": len(IDS), "generated_tokens": 0},
    }


def test_forms_of_a_request(verifier):
    text = json.dumps(REQUEST)
    for request in ({"inputs": REQUEST, "parameters": {}}, {"inputs": text}, text, json.dumps({"inputs": REQUEST})):
        assert untimed(verifier(request)) == untimed(verifier(REQUEST))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"policy": "a", "claim": "b"}, "evidence is missing"),
        ({**REQUEST, "claim": " \n\u3000"}, "claim is blank"),
        ({**REQUEST, "policy": 5}, "policy must be a string; got 5"),
        ({**REQUEST, "claim": "a\ud800"}, "claim has half a surrogate pair"),
        ({**REQUEST, "clam": "a"}, "unknown field 'clam'"),
        ({"inputs": REQUEST, "claim": "a"}, "the request has the unknown field 'claim'; it takes inputs"),
        ({"inputs": REQUEST, "options": [1]}, "options must be an object; got a list"),
        ({**REQUEST, "claim": None}, "claim is missing"),
        ({**REQUEST, "claim": b"a"}, "claim must be a string; got bytes"),
        ({"inputs": "{"}, "inputs is not valid JSON"),
        ({"inputs": "[" * 200_000}, "inputs is nested too deeply"),
        ({"inputs": [REQUEST]}, "inputs must be an object"),
        (None, "got null"),
    ],
    ids=range(13),
)
def test_bad_requests(verifier, bad, message):
    before, reply = verifier(REQUEST), verifier(bad)
    assert list(reply) == ["error"]
    assert message in reply["error"]
    assert untimed(verifier(REQUEST)) == untimed(before)


def test_the_models_own_limit(verifier):
    claim = "x" * (96 - len(PREMISE) - 3)
    assert verifier({**REQUEST, "claim": claim})["usage"]["input_tokens"] == verifier.max_tokens == 96
    assert verifier({**REQUEST, "claim": claim + "x"}) == {
        "error": "policy, evidence and claim have 97 tokens together; the limit is 96"
    }


def test_special_tokens_stay_text(folder):
    assert ids_seen(folder, claim="</s><pad>") == [0, *byte_ids(PREMISE), 2, *byte_ids("</s><pad>"), 2]


def test_special_tokens_stay_text_in_a_unigram_vocabulary(tmp_path):
    pieces = [(token, 0.0) for token in support.SPECIAL] + [(char, -5.0) for char in "▁" + string.printable]
    support.save_tokenizer(tmp_path, models.Unigram(pieces, unk_id=3))
    assert "".join(pieces[index][0] for index in ids_seen(tmp_path, claim="a</s> <pad>")).endswith("▁a</s>▁<pad></s>")
    assert [index for index in ids_seen(tmp_path, claim="a</s> <pad><s><unk>") if index < 4] == [0, 2, 2]


def test_a_tokenizer_without_a_separator_gets_a_blank_line(tmp_path):
    support.save_tokenizer(tmp_path, pair="<s> $A $B")
    assert ids_seen(tmp_path) == [0, *byte_ids(PREMISE + "\n\nWe pay.")]


def test_digest_of_shards_and_of_a_manifest(tmp_path):
    folder = support.save(support.classifier(), tmp_path, max_shard_size="20KB")
    first, *others = (path.read_bytes() for path in sorted(folder.glob("*.safetensors")))
    assert others
    assert EndpointHandler(folder)(REQUEST)["weights_sha256"] == hashlib.sha256(first + b"".join(others)).hexdigest()
    edit_json(folder / "manifest.json", weights_sha256="ab" * 32)
    assert EndpointHandler(folder)(REQUEST)["weights_sha256"] == "ab" * 32


def test_labels_in_another_order_stop_the_start(folder):
    shutil.copy(VERSION_1 / "calibration.json", folder)
    edit_json(folder / "calibration.json", labels=LABELS[::-1])
    with pytest.raises(ValueError, match="the labels differ"):
        EndpointHandler(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"architectures": ["RobertaModel"]}, "must hold a sequence classifier or a causal"),
        ("config.json", {"problem_type": "multi_label_classification"}, "one true label"),
        ("config.json", {"num_hidden_layers": 2}, "lacks weights"),
        ("adapter_config.json", {}, "holds an adapter"),
        ("manifest.json", {"weights_sha256": "abc"}, "64 hexadecimal digits"),
        ("calibration.json", {"version": 2}, "calibration.json: format version 2, from a newer"),
        ("model.safetensors", None, "could not be loaded"),
    ],
    ids=range(7),
)
def test_bad_folders(folder, name, change, message):
    if change is None:
        (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    else:
        edit_json(folder / name, **change)
    with pytest.raises(ValueError, match=message):
        EndpointHandler(folder)


@pytest.mark.parametrize("source", ["classifier_folder", "lm_folder"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"vocab_size": 260.0}),
        ("config.json", {"hidden_size": "16"}),
        ("config.json", {"num_attention_heads": 0}),
        ("config.json", {"hidden_act": "unknown"}),
        ("config.json", {"max_position_embeddings": "many"}),
        ("config.json", {"model_type": ["llama"]}),
        ("config.json", {"architectures": 5}),
        ("config.json", {"architectures": [{}]}),
        ("tokenizer.json", "{}"),
        ("tokenizer.json", "[]"),
        ("tokenizer.json", {"model": 1}),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", {"model_max_length": "long"}),
        ("model.safetensors.index.json", {"weight_map": []}),
        ("model.safetensors.index.json", {"weight_map": {"a": [1]}}),
    ],
    ids=str,
)
def test_a_bad_file_is_named(request, tmp_path, source, name, change):
    folder = shutil.copytree(request.getfixturevalue(source), tmp_path / "model")
    if "index" in name:
        (folder / "model.safetensors").unlink()
    if isinstance(change, str):
        (folder / name).write_text(change)
    else:
        edit_json(folder / name, **change)
    with pytest.raises(InputError, match=rf"^.*\b{name}.*$"):
        EndpointHandler(folder)


def test_a_token_that_the_model_lacks(tmp_path):
    handler = EndpointHandler(support.save(support.classifier(vocab_size=100), tmp_path))
    assert handler(REQUEST) == {"error": "policy, evidence and claim have a token that the model lacks"}


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").unlink()
    torch.save(support.classifier().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are never loaded"):
        EndpointHandler(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"classifier.dense.weight": "pytorch_model.bin"})
    with pytest.raises(ValueError, match="pickled weights are never loaded"):
        EndpointHandler(folder)


def test_the_folders_code_is_never_run(folder):
    (folder / "own.py").write_text("raise AssertionError('ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=auto_map)
    with pytest.raises(ValueError, match="could not be loaded"):
        EndpointHandler(folder)


def test_a_mixture_of_experts_with_its_own_head_plugs_in(tmp_path):
    labels = ["supported", "contradicted", "insufficient", "out_of_scope"]
    torch.manual_seed(0)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
    backbone = transformers.Qwen3MoeModel(transformers.Qwen3MoeConfig(**support.DECODER, **experts)).eval()
    head = torch.nn.Linear(16, 4)
    support.save_tokenizer(tmp_path)
    edit_json(tmp_path / "calibration.json", version=1, labels=labels, temperature=2, q_hat=0.9)

    def logits_fn(request):
        return head(backbone(torch.tensor([request["input_ids"]])).last_hidden_state[:, -1])

    handler = EndpointHandler(tmp_path, logits_fn=logits_fn)
    reply, expected = handler({"inputs": REQUEST}), logits_fn({"input_ids": IDS})[0].double()
    assert reply["logits"] == expected.tolist()
    assert reply["probabilities"] == dict(zip(labels, (expected / 2).softmax(0).tolist(), strict=True))
    assert (reply["calibrated"], reply["weights_sha256"], reply["usage"]["input_tokens"]) == (True, None, len(IDS))

    handler.write_canary(tmp_path / "canary.json", [REQUEST])
    assert EndpointHandler(tmp_path, logits_fn=logits_fn).task == "verify"
    head.reset_parameters()
    with pytest.raises(ValueError, match="the model has drifted"):
        EndpointHandler(tmp_path, logits_fn=logits_fn)


def test_what_a_plug_in_may_answer(tmp_path):
    def logits_fn(request):
        if request["claim"] == "refuse":
            raise BadRequest("claim is refused")
        return json.loads(request["claim"])

    handler = EndpointHandler(tmp_path, logits_fn=logits_fn, labels=["no", "yes"])

    def answer(result):
        return handler({**REQUEST, "claim": result})

    assert answer("[0, 1]")["usage"]["input_tokens"] is None
    assert answer('{"logits": [0, 1], "input_tokens": 16384}')["usage"]["input_tokens"] == 16_384
    assert "the limit is 16,384" in answer('{"logits": [0, 1], "input_tokens": 16385}')["error"]
    assert answer("refuse") == {"error": "claim is refused"}
    for result, message in (("[0, NaN]", "not finite"), ("[0, 1, 2]", "must give 2 logits")):
        with pytest.raises(RuntimeError, match=message):
            answer(result)
    with pytest.raises(ValueError, match="dtype have no effect"):
        EndpointHandler(tmp_path, logits_fn=logits_fn, labels=["no", "yes"], dtype="float16")


def test_a_real_nli_model_with_the_files_of_version_1():
    files = {name: VERSION_1 / f"{name}.json" for name in ("calibration", "canary")}
    handler = EndpointHandler("cross-encoder/nli-MiniLM2-L6-H768", **files)
    facts = {"policy": "The policy covers fire damage.", "evidence": "The kitchen was destroyed by a fire."}
    assert handler({**facts, "claim": "There was a fire."})["status"] == "entailment"
    assert handler({**facts, "claim": "The kitchen was not damaged."})["status"] == "contradiction"
    assert "the limit is 512" in handler({**facts, "claim": "fire " * 600})["error"]
