"""DPPO or GRPO against a live HTTP environment: `python train.py --help`. Manual: docs/training-example.md.

A KL penalty towards the taught model keeps each decision being tried, which could otherwise die out before it is
rewarded. Only `q_proj` and `k_proj` of the top layers train, since all their weights learn slowly or lose a decision.
"""

import json
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

try:
    import claims
    import huggingface_hub.constants
    import policy
    import report
    import server
    import torch
    import trl
    from answers import format_penalty, parse
    from client import Claim, Environment, EnvironmentFailure
    from datasets import Dataset
    from options import parse_options
    from transformers import PrinterCallback, set_seed

    import rlkernels.integrations.trl as rk_trl
except ModuleNotFoundError as error:
    sys.exit(f"{error}. In a clone of rlkernels: pip install '.[trl,plot]' httpx pydantic starlette uvicorn")


class NothingGraded(RuntimeError):
    """No rollout parsed, so the model trained on the format penalty alone."""


def make_reward(env: Environment) -> Callable[..., list[float]]:
    def claim_reward(completions: list[str], claim: list[dict[str, Any]], log_metric: Any, **_: Any) -> list[float]:
        rewards = []
        for text, fields in zip(completions, claim, strict=True):
            answer = parse(text)
            log_metric("env/parsed", float(answer is not None))
            if answer is None:
                rewards.append(format_penalty(text))
                continue
            score = env.score(Claim(**fields), answer)
            rewards.append(score.reward)
            for name, value in score.components.items():
                log_metric(f"env/{name}", value)
            if report.ACCURACY in score.components:
                log_metric(f"env/{report.ACCURACY}/{fields['task_id']}", score.components[report.ACCURACY])
        return rewards

    return claim_reward


def make_trainer(options: Namespace, model: Any, tokenizer: Any, env: Environment, dataset: Dataset) -> Any:
    host, ours = (trl, {}) if options.stock else (rk_trl, {"record_dir": str(options.output_dir / "run")})
    config = host.GRPOConfig(
        output_dir=str(options.output_dir),
        loss_type={"dppo": "dppo_tv", "grpo": "grpo"}[options.loss],
        max_steps=options.steps,
        learning_rate=options.lr,
        # A full first step can lose a decision before it is rewarded, and a full last one can break the format.
        lr_scheduler_type="warmup_stable_decay",
        warmup_steps=options.steps // 8,
        lr_scheduler_kwargs={"num_decay_steps": options.steps * 2 // 5, "decay_type": "linear"},
        adam_beta1=0.5,  # a run this short has no time to recover from an overshoot
        per_device_train_batch_size=options.claims_per_batch * options.generations,
        num_generations=options.generations,
        num_iterations=options.passes,
        # Below 1, few rollouts stray from the format. Their gradients are large, and drown those of the decisions.
        temperature=options.temperature,
        beta=options.beta,
        # Uncorrected, the penalty's pull on an answer grows as that answer becomes rare, so no decision dies out.
        use_bias_correction_kl=False,
        max_completion_length=options.max_tokens,
        # Dividing by a group's deviation would make a timid wrong answer count as much as a right one.
        scale_rewards="none",
        shuffle_dataset=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to=options.report_to,
        seed=options.seed,
        **ours,
    )
    trainer = host.GRPOTrainer(model, make_reward(env), config, train_dataset=dataset, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(report.Progress)
    return trainer


def run(options: Namespace, env: Environment, summary: dict[str, Any]) -> None:
    """Fills `summary` as it goes, so that a failure keeps what was measured."""
    env.check_health()
    n_claims = -(-options.steps // options.passes) * options.claims_per_batch
    training, evaluation = claims.split(env, n_claims, options.eval_claims)
    summary["claims"] = claims.describe(env, training, evaluation)
    title = "Claims not all held out" if summary["claims"]["evaluation_reuses_training"] else "Held-out claims"
    texts = [claim.text for claim in training]

    set_seed(options.seed)
    model, tokenizer = policy.load(options.model, texts)
    policy.freeze_lower_layers(model, options.top_layers)
    targets = policy.find_targets(model, options.modules)

    def prompt(claim: Claim) -> str:
        return policy.make_prompt(tokenizer, claim.text, instruct=not options.format_steps)

    def evaluate(stage: str) -> None:
        answers = policy.answer_greedily(model, tokenizer, list(map(prompt, evaluation)), options.max_tokens)
        summary[stage] = report.evaluate(env, evaluation, answers)
        print(f"{title}, {stage}: {json.dumps(summary[stage])}", flush=True)

    policy.check_fit(model, tokenizer, list(map(prompt, training + evaluation)), options.max_tokens)
    policy.teach_format(model, tokenizer, texts, options.format_steps, options.format_lr, options.seed)
    evaluate("before")

    dataset = Dataset.from_list([{"prompt": prompt(claim), "claim": claim._asdict()} for claim in training])
    with policy.as_reference(model):
        model = policy.train_only(model, targets, options.lora_rank)
        trainer = make_trainer(options, model, tokenizer, env, dataset)
    guard = rk_trl.RewardCollapseGuard(trainer, action=options.on_collapse)
    trainer.add_callback(guard)
    started = time.perf_counter()
    try:
        with timing_generation(model) as generation:
            trainer.train()
    finally:
        summary.update(describe_training(trainer, time.perf_counter() - started, sum(generation)))
        summary["collapsed_at"] = guard.collapsed_at
        # Adapters alone would lack the format steps, which changed the weights under them.
        model = model.merge_and_unload() if options.lora_rank else model
        for part in (model, tokenizer):
            part.save_pretrained(options.output_dir / "checkpoint")
        trainer.save_state()
        report.plot_curve(trainer.state.log_history, options.output_dir / "curve.png")

    evaluate("after")
    report.plot_components(
        {stage: summary[stage] for stage in ("before", "after")}, title, options.output_dir / "components.png"
    )
    summary["best_constant_answer"] = report.best_constant_answer(env, evaluation)
    if not summary["graded_rollouts"]:
        raise NothingGraded("no rollout parsed, so no reward of the server reached training. Raise --format-steps")


@contextmanager
def timing_generation(model: Any) -> Iterator[list[float]]:
    """Yields the seconds of each `generate()` call. Both trainers generate alike, so the rest is what differs."""
    generate, seconds = model.generate, []

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        tokens = generate(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return tokens

    model.generate = timed
    try:
        yield seconds
    finally:
        model.generate = generate


def describe_training(trainer: Any, seconds: float, generation_seconds: float) -> dict[str, Any]:
    state = trainer.state
    parsed = sum(line.get("env/parsed", 0) for line in state.log_history)
    tokens, masked = (
        sum(line.get(f"drift/{key}", 0) for line in state.log_history) for key in ("n_loss_tokens", "dppo_masked")
    )
    return {
        "global_step": state.global_step,
        "seconds_per_step": seconds / state.global_step if state.global_step else None,
        "generation_seconds_per_step": generation_seconds / state.global_step if state.global_step else None,
        "graded_rollouts": round(parsed * trainer.args.generation_batch_size),
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1e-9 if sys.platform == "darwin" else 1024e-9),
        "threads": torch.get_num_threads(),
        "dppo_masked_token_fraction": masked / tokens if tokens else None,
    }


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    summary: dict[str, Any] = {"completed": False, "global_step": 0, "options": vars(options)}
    started = time.perf_counter()
    try:
        with (
            nullcontext(options.env_url) if options.env_url else server.serve() as url,
            closing(Environment(url, fields=options.claim_fields)) as env,
        ):
            run(options, env, summary)
        summary["completed"] = True
    except (EnvironmentFailure, NothingGraded) as error:
        summary["error"] = str(error)
        print(f"Stopped at step {summary['global_step']}: {error}", file=sys.stderr)
    finally:
        # A run that never began leaves the folder free for the next try.
        if "before" in summary:
            summary["seconds"] = time.perf_counter() - started
            options.output_dir.mkdir(parents=True, exist_ok=True)
            (options.output_dir / "summary.json").write_text(json.dumps(summary, indent=2, default=str) + "\n")
            print(f"Results are in {options.output_dir}")
    return 0 if summary["completed"] else 1


if __name__ == "__main__":
    sys.exit(main())
