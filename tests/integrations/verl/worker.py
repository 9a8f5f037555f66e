"""verl's real `TrainingWorker` and FSDP engine on the CPU, and batches in the forms of both of its trainers."""

import os
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from io import StringIO
from unittest import mock

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.fsdp import _init_utils
from verl.models.transformers import monkey_patch
from verl.plugin.platform import platform_cuda, platform_manager
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers import engine_workers
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig, TrainingWorkerConfig
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import left_right_2_no_padding

PADDED, PACKED = {"use_remove_padding": False}, {"use_remove_padding": True}


class CpuPlatform(platform_cuda.PlatformCUDA):
    """verl has platforms for accelerators only."""

    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return torch.device("cpu")


@contextmanager
def on_the_cpu(store=None, rank=0, world_size=1):
    """Everything that is stood in for."""
    ranks = {"RANK": str(rank), "WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with (
        mock.patch.dict(os.environ, ranks, VERL_ENGINE_DEVICE="cuda", GLOO_SOCKET_IFNAME="lo"),
        mock.patch.object(platform_manager, "_current_platform", CpuPlatform()),
        mock.patch.multiple(torch.cpu, create=True, max_memory_allocated=int, max_memory_reserved=int, empty_cache=int),
        mock.patch.object(transformer_impl, "device_name", "cpu"),
        mock.patch.object(engine_workers, "set_numa_affinity"),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        # verl would import a class that TRL no longer has.
        mock.patch.object(monkey_patch, "is_trl_available", lambda: False),
        # verl would load onto the meta device on all ranks but the first, which this Transformers refuses.
        mock.patch.object(transformer_impl, "get_init_weight_context_manager", lambda **_: nullcontext),
        # FSDP1 refuses to broadcast the first weights on a CPU, although gloo can.
        mock.patch.object(_init_utils, "_check_module_states_for_sync_module_states"),
    ):
        dist.init_process_group("gloo", store=store or dist.HashStore(), rank=rank, world_size=world_size)
        try:
            yield
        finally:
            dist.destroy_process_group()


def training_worker(folder, actor, micro_batch_size, *, lr=0.0, optimizer=None, dtype="fp32", model=None, **engine):
    """An actor as `ActorRolloutRefWorker` builds it, with SDPA in place of FlashAttention."""
    model = {"load_tokenizer": False, "override_config": {"attn_implementation": "sdpa"}} | (model or {})
    sizes = {"micro_batch_size_per_gpu": micro_batch_size, "infer_micro_batch_size_per_gpu": micro_batch_size}
    engine = {"strategy": "fsdp2", "use_dynamic_bsz": False, "use_torch_compile": False} | sizes | engine
    with redirect_stdout(StringIO()):
        config = TrainingWorkerConfig(
            model_type="language_model",
            model_config=HFModelConfig(path=str(folder), **model),
            engine_config=FSDPEngineConfig(mixed_precision={"param_dtype": dtype}, **engine),
            optimizer_config=FSDPOptimizerConfig(lr=lr, total_training_steps=10, **optimizer or {}),
            checkpoint_config=CheckpointConfig(),
        )
        worker = engine_workers.TrainingWorker(config)
        worker.reset()
    worker.set_loss_fn(partial(ppo_loss, config=actor))
    return worker


def padded_fields(input_ids, attention_mask, width, **of_responses):
    """The legacy trainer's batch: prompts padded on the left to `width`, and responses on the right."""
    fields = {
        "input_ids": input_ids,
        "attention_mask": attention_mask.long(),
        "position_ids": (attention_mask.cumsum(1) - 1).clamp(min=0),
        "prompts": input_ids[:, :width],
        "responses": input_ids[:, width:],
    }
    return TensorDict(fields | of_responses, batch_size=len(input_ids))


def as_legacy_sends(fields, **settings):
    data = left_right_2_no_padding(fields.clone())
    tensordict_utils.assign_non_tensor(data, **settings)
    return data


def as_v1_sends(fields, **settings):
    """Every field is nested."""
    real, width = fields["attention_mask"].bool(), fields["prompts"].shape[1]

    def nested(name, values):
        if values.dim() == 1:
            return values
        whole = name in ("input_ids", "attention_mask", "position_ids", "teacher_ids", "teacher_logprobs")
        kept = real if whole else real[:, :width] if name == "prompts" else real[:, width:]
        return torch.nested.as_nested_tensor(
            [row[own] for row, own in zip(values, kept, strict=True)], layout=torch.jagged
        )

    data = TensorDict({name: nested(name, values) for name, values in fields.items()}, batch_size=len(real))
    data["loss_mask"] = data["response_mask"]
    tensordict_utils.assign_non_tensor(data, **settings)
    return data
