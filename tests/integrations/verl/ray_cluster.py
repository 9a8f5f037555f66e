"""A script: runs verl's code and ours in a worker of a one-node Ray cluster on loopback, and saves what it saw."""

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path
from unittest import mock


def compare_losses():
    """Runs in the worker, where only verl's own import can have loaded the plugin."""
    preloaded = "rlkernels" in sys.modules
    from verl.trainer.ppo.core_algos import get_policy_loss_fn

    from tests.integrations.verl.inputs import MODES, SPECIAL_MODES, actor_config, drifted_batch, evaluate

    def run(name):
        loss, gradient, metrics = evaluate(get_policy_loss_fn(name), drifted_batch(), actor_config())
        return {"loss": loss.item(), "gradient_norm": gradient.norm().item(), **metrics}

    losses = {mode: {"verl": run(mode), "ours": run(f"rlkernels_{mode}")} for mode in MODES + SPECIAL_MODES}
    return {"pid": os.getpid(), "preloaded": preloaded, "losses": losses}


def compare_engines():
    preloaded = "rlkernels" in sys.modules
    from tests.integrations.verl.updates import actor, assert_same_update, rollouts
    from tests.integrations.verl.worker import on_the_cpu
    from tests.models.support import tiny_model

    with on_the_cpu(), tempfile.TemporaryDirectory() as folder:
        tiny_model().save_pretrained(folder)
        stock = actor(folder, False, "dppo_tv")
        fused = actor(folder, False, model={"external_lib": "rlkernels.integrations.verl.engine"})
        return {"pid": os.getpid(), "preloaded": preloaded, "metrics": assert_same_update(stock, fused, rollouts())}


def main(task, report_path):
    # Without the first, Ray replaces 127.0.0.1 by the address that it finds by routing to a public DNS server.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # or Ray leaves one in the home folder
    os.environ["RLKERNELS_RECORD_DIR"] = str(Path(report_path).with_name("run"))
    os.environ.update(RAY_worker_niceness="0")  # or other tests starve the worker
    import ray
    from ray._private.node import Node

    # The API server asks the clouds' metadata addresses where it runs, even with no dashboard and no usage stats.
    # Tasks do not need it. The folder is not pytest's, whose paths are too long for Unix sockets.
    with mock.patch.object(Node, "start_api_server"), tempfile.TemporaryDirectory(dir="/tmp") as folder:
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            resources={"TPU": 0},  # on finding one, Ray would query the metadata server too
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            report = ray.get(ray.remote(globals()[task]).remote(), timeout=300)
            report.update(driver_pid=os.getpid(), nodes=[node["NodeManagerAddress"] for node in ray.nodes()])
            report["addresses"] = socket_addresses()
        finally:
            ray.shutdown(wait_for_processes=True)
    Path(report_path).write_text(json.dumps(report))


def socket_addresses():
    """Both ends of every internet socket that the cluster holds."""
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in processes}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in pids]
    return sorted({end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end})


if __name__ == "__main__":
    main(*sys.argv[1:])
