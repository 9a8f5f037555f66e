"""Drawing the claims to train and to evaluate on, and saying what they are."""

from typing import Any

from client import TASKS, Claim, Environment, EnvironmentFailure
from observations import missing, outline

HELD_OUT_SEEDS = 1_000_000
_TRIES = 20


def draw_claims(env: Environment, count: int, first_seed: int, unlike: frozenset[str] = frozenset()) -> list[Claim]:
    """The tasks take turns, so that no batch pulls towards one decision. Two seeds may give the same text.

    A text in `unlike` is passed over, until a task gives `_TRIES` of them in a row: that task has no others.
    """
    claims: list[Claim] = []
    exhausted: set[str] = set()
    seed = first_seed
    for index in range(count):
        task = TASKS[index % len(TASKS)]
        for _ in range(_TRIES):
            claim = env.claim(task, seed)
            seed += 1
            if task in exhausted or claim.text not in unlike:
                break
        else:
            exhausted.add(task)
        claims.append(claim)
    return claims


def split(env: Environment, n_training: int, n_evaluation: int) -> tuple[list[Claim], list[Claim]]:
    """Claims for training and for evaluation, which share no text if the server has enough different ones."""
    evaluation = draw_claims(env, n_evaluation, HELD_OUT_SEEDS)
    training = draw_claims(env, n_training, 0, unlike=frozenset(claim.text for claim in evaluation))
    if unknown := missing(env.fields, env.fields_shown):
        raise EnvironmentFailure(f"--claim-fields: no observation of {env.url} has {', '.join(unknown)}")
    return training, evaluation


def describe(env: Environment, training: list[Claim], evaluation: list[Claim]) -> dict[str, Any]:
    """Prints and returns what the model sees of the claims, and whether the evaluation is of new ones."""
    trained_on = {claim.text for claim in training}
    reused = sum(claim.text in trained_on for claim in evaluation)
    shown, left_out = sorted(env.fields_shown), outline(env.fields_left_out, env.fields_shown)
    if left_out:
        print(f"The model sees these fields of an observation: {shown}. --claim-fields chooses others.")
        print(f"It does not see: {left_out}", flush=True)
    if reused:
        print(
            f"Evaluation reuses training claims: {reused} of its {len(evaluation)} are also trained on, because the "
            "server has too few different ones. Its scores do not show how the model does on new claims.",
            flush=True,
        )
    return {
        "fields_shown": shown,
        "fields_left_out": left_out,
        "different_in_training": len(trained_on),
        "different_in_evaluation": len({claim.text for claim in evaluation}),
        "evaluation_reuses_training": reused,
    }
