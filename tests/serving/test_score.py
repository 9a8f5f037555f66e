import functools
import itertools
import json
import math

import pytest
import torch
import transformers

import rlkernels as rk
from rlkernels.serving import EndpointHandler
from tests.serving import support
from tests.serving.support import VOCAB, byte_ids, causal_lm, plain_scores, untimed

IDS = {"prompt_ids": [0, 50, 60], "completion_ids": [70, 2, 1, VOCAB - 1]}
SAMPLED = {**IDS, "sampler_logprobs": [-0.1, -0.2, -9.0, -5.0]}
UNLIKELY = {**IDS, "sampler_logprobs": [-40.0] * 4}
FAMILIES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 3.0, "attn_logit_softcapping": None, "head_dim": 8},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
    "phi": {},
    "gpt2": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8},
}


def assert_scores(reply, expected, tolerance=1e-4):
    assert reply["logprobs"] == pytest.approx(expected[0], abs=tolerance)
    assert reply["entropy"] == pytest.approx(expected[1], abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_against_their_own_logits(tmp_path, family):
    model = causal_lm(family, **FAMILIES[family])
    model.save_pretrained(tmp_path)
    handler = EndpointHandler(tmp_path)
    assert_scores(handler({**IDS, "temperature": 0.7}), plain_scores(model, *IDS.values(), 0.7))
    assert "no tokenizer; send prompt_ids" in handler({"prompt": "a", "completion": "b"})["error"]
    assert_scores(EndpointHandler(tmp_path, dtype="bfloat16")(IDS), plain_scores(model, *IDS.values()), 0.5)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: 1.01 * logits,
        lambda logits: logits.clamp(-1, 1),
        lambda logits: logits.index_fill(-1, torch.tensor([77]), -math.inf),
    ],
    ids=["scale", "clamp", "one banned token"],
)
def test_any_change_to_the_logits_is_followed(lm_folder, monkeypatch, change):
    original = transformers.LlamaForCausalLM.forward

    @functools.wraps(original)
    def forward(*args, **kwargs):
        output = original(*args, **kwargs)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    expected = plain_scores(causal_lm(), *IDS.values())
    assert EndpointHandler(lm_folder, device="cpu")(IDS)["logprobs"] == pytest.approx(expected[0], abs=1e-4)


def test_weights_that_give_no_finite_logits_stop_the_start(tmp_path):
    model = causal_lm()
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(ValueError, match="gives logits that are not finite"):
        EndpointHandler(support.save(model, tmp_path), device="cpu")


def test_text_is_scored_as_text_without_the_models_head(scorer, monkeypatch):
    expected = plain_scores(causal_lm(), [0, *byte_ids("<s>Hi")], byte_ids(" é</s>"))
    linear = torch.nn.functional.linear

    def any_but_the_head(states, weight, bias=None):
        assert len(weight) != VOCAB
        return linear(states, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", any_but_the_head)
    reply = scorer({"inputs": {"prompt": "<s>Hi", "completion": " é</s>"}})
    assert_scores(reply, expected)
    assert reply["completion_ids"] == byte_ids(" é</s>")
    assert reply["usage"] == {"input_tokens": 13, "generated_tokens": 0}
    assert "drift" not in reply


def test_a_list_gives_what_each_gives_alone(scorer):
    items = [SAMPLED, {"prompt": "A longer prompt", "completion_ids": [9]}]
    for request in (items, {"inputs": items}, {"inputs": json.dumps(items)}):
        assert [untimed(reply) for reply in scorer(request)] == [untimed(scorer(item)) for item in items]


@pytest.mark.parametrize(
    ("advantages", "dppo", "mask"),
    [
        (-1, {}, [False, False, True, True]),
        ([1, -1, 0, 2.5], {}, [True, False, True, True]),
        (-1, {"delta": 0.86}, [False, True, True, True]),
    ],
)
def test_drift_mask_and_loss(scorer, advantages, dppo, mask):
    reply = scorer({**SAMPLED, "advantages": advantages, "dppo": dppo})
    tokens = [torch.tensor(x).float().expand(4) for x in (reply["logprobs"], SAMPLED["sampler_logprobs"], advantages)]
    objective = rk.DPPO(**dppo)
    assert reply["dppo_mask"] == mask
    assert reply["drift"] == rk.drift_stats(*tokens, dppo=objective, backend="reference").to_dict()
    assert reply["loss"] == rk.policy_loss(*tokens, objective=objective, backend="reference").loss.item()
    assert json.loads(json.dumps(reply, allow_nan=False)) == reply


def test_null_lifts_the_ratio_cap_and_is_absent_elsewhere(scorer):
    request = {**UNLIKELY, "advantages": -1}
    nulls = {"prompt": None, "temperature": None, "dppo": dict.fromkeys(("metric", "delta", "delta_high"))}
    assert untimed(scorer({**request, **nulls})) == untimed(scorer(request))
    reply = scorer({**request, "dppo": {"ratio_cap": None}})
    tokens = torch.tensor(reply["logprobs"]), torch.full((4,), -40.0), torch.full((4,), -1.0)
    assert reply["loss"] == rk.policy_loss(*tokens, objective=rk.DPPO(ratio_cap=None)).loss.item()
    assert (reply["drift"]["ratio_cap_hits"], scorer(request)["drift"]["ratio_cap_hits"]) == (0, 4)


def test_extreme_numbers_give_json_or_an_error(scorer):
    extremes = [-1e30, -40, 1e-3], [-1e30, 1e-45, 1e30], [None, 1e-37, 1e30], [1e-3, 1e3], ["tv", "kl"]
    for logprob, advantage, cap, temperature, metric in itertools.product(*extremes):
        numbers = {"sampler_logprobs": [logprob] * 4, "advantages": advantage, "temperature": temperature}
        reply = scorer({**IDS, **numbers, "dppo": {"metric": metric, "ratio_cap": cap}})
        assert json.loads(json.dumps(reply, allow_nan=False)) == reply


def test_drift_without_advantages(scorer):
    reply = scorer({**IDS, "sampler_logprobs": scorer(IDS)["logprobs"]})
    assert (reply["drift"]["n_loss_tokens"], reply["drift"]["policy_drift_abs_p_max"]) == (4, 0)
    assert not {"loss", "dppo_mask"} & set(reply)
    assert scorer(SAMPLED)["drift"]["abs_drift_gt_delta_tokens"] == 2


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompt": "a"}, "completion is missing"),
        ({"prompt": " ", "completion": "b"}, "prompt is blank"),
        ({"prompt": "a", "completion": ["b"]}, "completion must be a string; got a list"),
        ({**IDS, "prompt": "a"}, "prompt and prompt_ids are both given"),
        ({**IDS, "prompt_ids": []}, "prompt_ids is empty"),
        ({**IDS, "prompt_ids": [1, VOCAB]}, f"prompt_ids[1] must be a token id, 0 to {VOCAB - 1}"),
        ({**IDS, "completion_ids": [-100]}, "completion_ids[0] must be a token id"),
        ({**IDS, "completion_ids": [True]}, "got a boolean"),
        ({**IDS, "prompt_ids": [5] * 125}, "prompt_ids and completion_ids have 129 tokens together; the limit is 128"),
        ({**IDS, "temperature": 0}, "temperature must be a number from"),
        ({**IDS, "advantages": 1}, "advantages needs sampler_logprobs"),
        ({**IDS, "sampler_logprobs": [-1]}, "sampler_logprobs has length 1, but the completion has length 4"),
        ({**IDS, "sampler_logprobs": [-1, math.nan, -1, -1]}, "sampler_logprobs[1] must be a number"),
        ({**IDS, "sampler_logprobs": [0.5] * 4}, "sampler_logprobs[0] must be a number"),
        ({**SAMPLED, "advantages": [1]}, "advantages has length 1"),
        ({**SAMPLED, "advantages": 10**400}, "advantages must be a number"),
        ({**SAMPLED, "dppo": {"delta": -1}}, "dppo is not valid: delta"),
        ([IDS, {**IDS, "prompt_ids": "a"}], "inputs[1].prompt_ids must be a list"),
        ([IDS, [IDS]], "inputs[1] must be an object"),
        ({**IDS, "completion_ids": [1.0]}, "completion_ids[0] must be a token id, 0 to 259; got 1.0"),
        ({**IDS, "temperature": "1"}, "temperature must be a number from 0.001 to 1000; got a string"),
        ({**SAMPLED, "advantages": [1, 2, True, 4]}, "advantages[2] must be a number from -1e+30 to 1e+30; got a bool"),
        ([{**SAMPLED, "dppo": {"delta": "a"}}], "inputs[0].dppo.delta must be a number"),
        ([{**SAMPLED, "dppo": {"cap": None}}], "inputs[0].dppo has the unknown field 'cap'; it takes metric, delta"),
        ({**UNLIKELY, "advantages": 1e30, "dppo": {"ratio_cap": 1e30}}, "advantages are too large"),
        ([{**UNLIKELY, "advantages": -1e30, "dppo": {"ratio_cap": None}}], "inputs[0].advantages are too large"),
        ([], "inputs is an empty list"),
        ({"prompt": "<s>Hi", "completion": "!", "sampler_logprobs": [-1.0]}, "prompt has <s>, which is text here"),
    ],
    ids=range(28),
)
def test_bad_requests(scorer, bad, message):
    before, reply = scorer(IDS), scorer({"inputs": bad})
    assert list(reply) == ["error"]
    assert message in reply["error"]
    assert untimed(scorer(IDS)) == untimed(before)


def test_token_limits(tmp_path, scorer):
    assert scorer({**IDS, "prompt_ids": [5] * 124})["usage"]["input_tokens"] == 128
    folder = support.save(causal_lm(max_position_embeddings=32_768), tmp_path)
    assert "the limit is 16,384" in EndpointHandler(folder)({**IDS, "prompt_ids": [5] * 16_381})["error"]
    assert "the limit is 6" in EndpointHandler(folder, max_tokens=6)(IDS)["error"]
    with pytest.raises(ValueError, match="takes at most 32,768"):
        EndpointHandler(folder, max_tokens=40_000)


def test_a_classifiers_options_are_refused(lm_folder):
    with pytest.raises(ValueError, match=r"calibration\.json is for a classifier"):
        EndpointHandler(lm_folder, calibration=support.VERSION_1 / "calibration.json")


def test_a_real_language_model():
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    handler = EndpointHandler(name, dtype="float32")
    right, wrong = handler([{"prompt": prompt, "completion": city} for city in (" Paris.", " Berlin.")])
    assert sum(right["logprobs"]) > sum(wrong["logprobs"]) + 3
    model = transformers.AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.float32)
    prompt_ids = transformers.AutoTokenizer.from_pretrained(name)(prompt)["input_ids"]
    assert_scores(right, plain_scores(model, prompt_ids, right["completion_ids"]), 1e-3)
