"""--fast, --oracle-device and --ray change what a verdict costs, and never the verdict."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import forked
import sweep
from helpers import ROOT, assert_passes, assert_refused, breach, stages, wait_for


def trace_of(name, folder, dtype="f32", edit=None, **settings):
    architecture = sweep.ARCHITECTURES[name].with_settings(**settings)
    sweep.save_checkpoint(architecture, folder / "model", seed=3)
    port = sweep.load_port(architecture, folder / "model", dtype)
    if edit:
        edit(port)
    sweep.record(port, architecture.inputs(3), folder / "trace.safetensors")
    return "run", "--model", folder / "model", "--trace", folder / "trace.safetensors"


def wrong_scale(layer):
    def edit(port):
        port.model.layers[layer].self_attn.scaling = 1.0

    return edit


def test_fast_leaves_out_total_error_until_a_stage_is_near_a_limit(parity, tmp_path):
    words = trace_of("llama", tmp_path, edit=wrong_scale(1))
    full, fast = parity(*words, "--no-diagnosis"), parity(*words, "--no-diagnosis", "--fast")
    assert breach(fast, "model.layers.1")["message"] == breach(full)["message"]
    assert any("--fast left out total error" in note for note in fast.report["notes"])
    passed = stages(full)["model.layers.0"]
    assert passed["total_error"] is not None
    assert stages(fast)["model.layers.0"]["total_error"] is None
    assert stages(fast)["model.layers.0"]["statistics"] == passed["statistics"]
    assert stages(fast)["model.layers.1"] == stages(full)["model.layers.1"]


def took_fast_path(result):
    return any("left out the f64 truth" in note for note in result.report["notes"])


def in_eager(port):
    """So that it rounds otherwise than the fused run that `--fast` looks at first."""
    port.set_attn_implementation("eager")
    port.model.layers[1].mlp.register_forward_hook(lambda _, args, own: own / 3 * 3)


@pytest.mark.parametrize(("name", "dtype"), [("llama", "f32"), ("mixtral", "f32"), ("llama", "bf16")])
def test_fast_passes_a_clear_f32_trace_without_a_truth(parity, tmp_path, name, dtype):
    words = trace_of(name, tmp_path, dtype, in_eager)
    fast = parity(*words, "--fast")
    assert_passes(fast)
    assert took_fast_path(fast) == (dtype == "f32")
    assert list(stages(fast)) == list(stages(parity(*words)))
    assert fast.report["below_floor"]["ruled_out"]


def faint_gain(port):
    port.model.layers[1].mlp.register_forward_hook(lambda _, args, own: own * (1 + 3e-6))


def faint_epsilon(port):
    port.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-5


@pytest.mark.parametrize("fault", [faint_gain, faint_epsilon])
def test_fast_finds_a_fault_below_the_floor(parity, tmp_path, fault):
    # A long sum raises the least floor, so that neither fault comes near a limit.
    words = trace_of("llama", tmp_path, edit=fault, intermediate_size=8192)
    assert_passes(parity(*words, "--no-below-floor"))
    assert took_fast_path(parity(*words, "--no-below-floor", "--fast"))
    fast = parity(*words, "--fast")
    assert not took_fast_path(fast)
    assert breach(fast, "model.layers.1")["cause"] == breach(parity(*words))["cause"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_a_missing_device_is_the_environments_failure(parity, tmp_path):
    assert_refused(parity(*trace_of("llama", tmp_path), "--oracle-device", "cuda"), "no CUDA device", code=3)


def hide_ray():
    sys.modules["ray"] = None


def test_ray_is_an_optional_install(parity, tmp_path):
    assert_refused(parity(*trace_of("llama", tmp_path), "--ray", "local", before=hide_ray), "pip install ray", code=3)


starts_ray = pytest.mark.skipif(not os.environ.get("PARITY_TEST_RAY"), reason="slow; `./dev test-ray` runs it")

TWO_NODES = """
import sys
from parity_oracle.rpc.ray.ray_pool import keeping_to_this_machine
with keeping_to_this_machine():
    from ray.cluster_utils import Cluster
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def findings(result):
    first = result.report["first_breach"]
    return result.report["cases"], result.report["notes"], first and {**first, "reproducer": None}


def workers_of(cluster):
    """By the session that the cluster's process leads, so that no other process can be among them."""
    listed = subprocess.run(["ps", "-s", str(cluster.pid), "-o", "pid=,args="], capture_output=True, text=True)
    return [int(line.split()[0]) for line in listed.stdout.splitlines() if "ray::" in line and "OracleWorker" in line]


@starts_ray
def test_two_nodes_give_the_report_of_one_machine_although_a_worker_dies(parity, tmp_path):
    words = trace_of("qwen3_moe", tmp_path, "bf16", wrong_scale(2), num_hidden_layers=4)
    env = {**os.environ, "PYTHONPATH": str(ROOT / "oracle_py")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=env, start_new_session=True, **pipes) as cluster:
        flags = ["--keep-going", "--threads", 1, "--ray", cluster.stdout.readline().strip(), "--out", tmp_path / "out"]
        running = forked.Running(*words, *flags, env={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        wait_for(lambda: running.process.exitcode is not None or (tmp_path / "out/tensors").exists())
        workers = workers_of(cluster)
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        spread = running.wait()
    assert len(workers) == 3, spread
    assert breach(spread, "model.layers.2")["cause"]["confirmed"]
    assert findings(spread) == findings(parity(*words, "--keep-going"))


SWITCH_AFTER_AN_IMPORT = """
import os, ray
from parity_oracle.rpc.ray.ray_pool import keeping_to_this_machine
ray._private.services.node_ip_address_from_perspective = lambda address: "every interface"
before = dict(os.environ)
with keeping_to_this_machine():
    print(ray.util.get_node_ip_address(), os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"])
print(ray.util.get_node_ip_address(), dict(os.environ) == before)
"""


def test_a_local_cluster_keeps_to_loopback_whatever_ran_before_it_and_leaves_the_next_run_alone():
    env = {**os.environ, "PYTHONPATH": str(ROOT / "oracle_py"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    said = subprocess.check_output([sys.executable, "-c", SWITCH_AFTER_AN_IMPORT], env=env, text=True)
    assert said.splitlines() == ["127.0.0.1 0", "every interface True"]


def test_a_local_cluster_judges_layers_that_share_a_cache(parity, tmp_path):
    words = (*trace_of("gemma3n_text", tmp_path), "--fast")
    spread = parity(*words, "--ray", "local")
    assert_passes(spread)
    assert findings(spread) == findings(parity(*words))
