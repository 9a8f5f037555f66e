import pytest
import torch

from rlkernels.serving import EndpointHandler
from tests.serving import support
from tests.serving.support import REQUEST, edit_json

REQUESTS = [{**REQUEST, "claim": "We pay" + "!" * count} for count in range(8)]


def test_a_wrong_dtype_or_checkpoint_stops_the_start(folder, verifier):
    verifier.write_canary(folder / "canary.json", REQUESTS)
    assert "logits" in EndpointHandler(folder)(REQUEST)
    with pytest.raises(ValueError, match=r"canary.json: the model has drifted: cases\[\d\] .* delta is 0.001"):
        EndpointHandler(folder, dtype="bfloat16")
    support.save(support.classifier(seed=1), folder)
    with pytest.raises(ValueError, match="has drifted"):
        EndpointHandler(folder)


@pytest.mark.parametrize(("metric", "divergence"), [("tv", 0.25), ("kl", 0.1308120)])
def test_either_side_of_delta(tmp_path, metric, divergence):
    case = {"request": REQUEST, "logits": torch.tensor([0.75, 0.25]).log().tolist(), "note": "a user's own"}
    options = {"logits_fn": lambda _: [3, 3], "labels": ["no", "yes"]}
    edit_json(tmp_path / "canary.json", version=1, metric=metric, delta=divergence + 1e-5, cases=[case])
    EndpointHandler(tmp_path, **options)
    edit_json(tmp_path / "canary.json", delta=divergence - 1e-5)
    with pytest.raises(ValueError, match=f"diverges by {divergence:.3g}"):
        EndpointHandler(tmp_path, **options)


def test_a_language_model_has_a_canary_too(tmp_path, lm_folder, scorer):
    scorer.write_canary(tmp_path / "canary.json", [{"prompt": "Two and two", "completion": " make four."}])
    assert EndpointHandler(lm_folder, canary=tmp_path / "canary.json").task == "score"
    with pytest.raises(ValueError, match="has drifted"):
        EndpointHandler(support.save(support.causal_lm(seed=1), tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "a newer rlkernels"),
        ({"delta": None}, "delta is missing"),
        ({"metric": "js"}, "metric"),
        ({"cases": []}, "cases is empty"),
        ({"cases": [{"request": REQUEST}]}, "logits is missing"),
        ({"cases": [{"request": {}, "logits": [0, 0, 0]}]}, r"cases\[0\]: policy is missing"),
        ({"cases": [{"request": REQUEST, "logits": [0, 0]}]}, "length 2, but the model gives 3"),
    ],
    ids=range(7),
)
def test_a_bad_file_stops_the_start(folder, verifier, change, message):
    verifier.write_canary(folder / "canary.json", [REQUEST])
    edit_json(folder / "canary.json", **change)
    with pytest.raises(ValueError, match=message):
        EndpointHandler(folder)
