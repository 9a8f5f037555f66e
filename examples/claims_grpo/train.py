"""DPPO or GRPO against a live HTTP environment: `python train.py --help`. Manual: docs/training-example.md."""

import json
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

try:
    import huggingface_hub.constants
    import policy
    import report
    import server
    import torch
    import trl
    from answers import format_penalty, parse
    from client import TASKS, Claim, Environment, EnvironmentFailure
    from datasets import Dataset
    from options import parse_options
    from transformers import PrinterCallback, set_seed

    import rlkernels.integrations.trl as rk_trl
except ModuleNotFoundError as error:
    sys.exit(f"{error}. In a clone of rlkernels: pip install '.[trl,plot]' httpx pydantic starlette uvicorn")

HELD_OUT_SEEDS = 1_000_000


def draw_claims(env: Environment, count: int, first_seed: int, unlike: frozenset[str] = frozenset()) -> list[Claim]:
    """The tasks take turns, so that no batch pulls towards one decision. Two seeds may give the same text."""
    claims: list[Claim] = []
    for seed in range(first_seed, first_seed + 20 * count):
        if (claim := env.claim(TASKS[len(claims) % len(TASKS)], seed)).text not in unlike:
            claims.append(claim)
        if len(claims) == count:
            return claims
    raise EnvironmentFailure(f"the environment at {env.url} has too few different claims to hold any out")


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
        return rewards

    return claim_reward


def make_trainer(options: Namespace, model: Any, tokenizer: Any, env: Environment, dataset: Dataset) -> Any:
    host, ours = (trl, {}) if options.stock else (rk_trl, {"record_dir": str(options.output_dir / "run")})
    config = host.GRPOConfig(
        output_dir=str(options.output_dir),
        loss_type={"dppo": "dppo_tv", "grpo": "grpo"}[options.loss],
        max_steps=options.steps,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        adam_beta1=0.5,  # a run this short has no time to recover from an overshoot
        per_device_train_batch_size=options.claims_per_batch * options.generations,
        num_generations=options.generations,
        num_iterations=options.passes,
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
    held_out = draw_claims(env, options.eval_claims, HELD_OUT_SEEDS)
    n_claims = -(-options.steps // options.passes) * options.claims_per_batch
    claims = draw_claims(env, n_claims, 0, unlike=frozenset(claim.text for claim in held_out))
    texts = [claim.text for claim in claims]

    set_seed(options.seed)
    model, tokenizer = policy.load(options.model, texts)
    policy.freeze_lower_layers(model, options.top_layers)
    targets = policy.find_targets(model, options.modules)

    def prompt(claim: Claim) -> str:
        return policy.make_prompt(tokenizer, claim.text, instruct=not options.format_steps)

    def evaluate(stage: str) -> None:
        answers = policy.answer_greedily(model, tokenizer, list(map(prompt, held_out)), options.max_tokens)
        summary[stage] = report.evaluate(env, held_out, answers)
        print(f"Held-out claims, {stage}: {json.dumps(summary[stage])}", flush=True)

    policy.teach_format(model, tokenizer, texts, options.format_steps, options.format_lr, options.seed)
    evaluate("before")

    model = policy.train_only(model, targets, options.lora_rank)
    dataset = Dataset.from_list([{"prompt": prompt(claim), "claim": claim._asdict()} for claim in claims])
    trainer = make_trainer(options, model, tokenizer, env, dataset)
    guard = rk_trl.RewardCollapseGuard(trainer, action=options.on_collapse)
    trainer.add_callback(guard)
    started = time.perf_counter()
    try:
        trainer.train()
    finally:
        summary.update(describe_training(trainer.state, time.perf_counter() - started), collapsed_at=guard.collapsed_at)
        # Adapters alone would lack the format steps, which changed the weights under them.
        model = model.merge_and_unload() if options.lora_rank else model
        for part in (model, tokenizer):
            part.save_pretrained(options.output_dir / "checkpoint")
        trainer.save_state()
        report.plot_curve(trainer.state.log_history, options.output_dir / "curve.png")

    evaluate("after")
    report.plot_components(
        {stage: summary[stage] for stage in ("before", "after")}, options.output_dir / "components.png"
    )
    summary["best_constant_answer"] = report.best_constant_answer(env, held_out)


def describe_training(state: Any, seconds: float) -> dict[str, Any]:
    tokens, masked = (
        sum(line.get(f"drift/{key}", 0) for line in state.log_history) for key in ("n_loss_tokens", "dppo_masked")
    )
    return {
        "global_step": state.global_step,
        "seconds_per_step": seconds / state.global_step if state.global_step else None,
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1e-9 if sys.platform == "darwin" else 1024e-9),
        "threads": torch.get_num_threads(),
        "dppo_masked_token_fraction": masked / tokens if tokens else None,
    }


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    summary: dict[str, Any] = {"completed": False, "global_step": 0, "options": vars(options)}
    try:
        with (
            nullcontext(options.env_url) if options.env_url else server.serve() as url,
            closing(Environment(url)) as env,
        ):
            run(options, env, summary)
        summary["completed"] = True
    except EnvironmentFailure as error:
        summary["error"] = str(error)
        print(f"Stopped at step {summary['global_step']}: {error}", file=sys.stderr)
    finally:
        # A run that never began leaves the folder free for the next try.
        if "before" in summary:
            options.output_dir.mkdir(parents=True, exist_ok=True)
            (options.output_dir / "summary.json").write_text(json.dumps(summary, indent=2, default=str) + "\n")
            print(f"Results are in {options.output_dir}")
    return 0 if summary["completed"] else 1


if __name__ == "__main__":
    sys.exit(main())
