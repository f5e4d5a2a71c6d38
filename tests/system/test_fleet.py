"""The examples in the fleet page, in a real Prometheus and a real DuckDB."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import duckdb
import pytest

from profiling_daemon import Execution, Runtime
from tests.docs import example
from tests.processes import Classifier, Daemon, Namespace, Processes, require
from tests.recorded import EXPECTED, RECORDINGS
from tests.reports import record
from tests.scraping import Exporter, fetch, promtool
from tests.scripts import Script
from tests.spikes import inference, spiky
from tests.waiting import wait_until

PAGE = "docs/fleet.md"
ALERT_TEST = """
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'NAME{instance="slow", process="camera", le="0.05"}', values: 0+90x20}
      - {series: 'NAME{instance="slow", process="camera", le="0.1"}', values: 0+100x20}
      - {series: 'NAME{instance="slow", process="camera", le="+Inf"}', values: 0+100x20}
      - {series: 'NAME{instance="fast", process="camera", le="0.05"}', values: 0+100x20}
      - {series: 'NAME{instance="fast", process="camera", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: SlowInference
        exp_alerts:
          - exp_labels: {instance: slow, process: camera}
            exp_annotations: {summary: p99 latency of camera on slow is above 50 ms}
  - interval: 1m
    input_series:
      - {series: 'EXCESS{instance="busy", process="camera", cause="cpu_wait"}', values: 0+6x40}
      - {series: 'EXCESS{instance="busy", process="camera", cause="input"}', values: 0+9x40}
      - {series: 'EXCESS{instance="busy", process="camera", cause="blocked"}', values: 0+0.1x40}
      - {series: 'EXCESS{instance="calm", process="camera", cause="cpu_wait"}', values: 0+0x40}
      - {series: 'TOTAL{instance="busy", process="camera"}', values: 0+40x40}
      - {series: 'TOTAL{instance="calm", process="camera"}', values: 0+40x40}
    alert_rule_test:
      - eval_time: 30m
        alertname: InferenceSpikes
        exp_alerts:
          - exp_labels: {instance: busy, process: camera, cause: cpu_wait}
            exp_annotations: {summary: camera on busy loses 15% of its inference time to cpu_wait}
""".replace("NAME", "profiling_timeline_inference_duration_seconds_bucket")
ALERT_TEST = ALERT_TEST.replace("EXCESS", "profiling_timeline_excess_seconds_total")
ALERT_TEST = ALERT_TEST.replace("TOTAL", "profiling_timeline_inference_duration_seconds_sum")


def start_prometheus(processes, configuration):
    """Returns a function that gives the values of a query."""
    (processes.home / "prometheus.yml").write_text(configuration)
    (processes.home / "alerts.yml").write_text(example(PAGE, "yaml", "SlowInference"))
    server = processes.start(
        ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    )
    wait_until(lambda: "ready to receive web requests" in server.err())
    [place] = re.findall(r'"Listening on" address=(\S+)', server.err())

    def query(expression):
        answer = json.loads(fetch(f"http://{place}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    return query


def test_prometheus_counts_every_inference_on_two_boards(processes, classifier_path, home):
    require(shutil.which("prometheus"), "Prometheus is not installed")
    configuration, programs = example(PAGE, "yaml", "scrape_configs").replace("15s", "500ms"), []
    for number in (1, 2):
        (home / f"{number}").mkdir()
        board = Processes(home / f"{number}")  # ended with the rest, since they bear the test's mark
        namespace = Namespace(board)
        daemon = Daemon(board, namespace=namespace).start()
        exporter = Exporter(board, "--connect", daemon.address)
        configuration = configuration.replace(f"board-{number}:9464", exporter.place)
        programs.append(Classifier(board, namespace.command(classifier_path), timeline=number - 1))
    query = start_prometheus(processes, configuration)

    programs[0].run(130)
    programs[1].run_in_step(70, daemon)
    wait_until(lambda: query(example(PAGE, "promql", "inferences_run")) == [200])
    assert query('profiling_timeline_layer_executions_total{layer="conv1", process="classifier"}') == [70]
    promtool("check", "metrics", input=exporter.text())

    programs[1].run(70)
    p99 = re.search(r"expr: \|(.*?)> 0.05", (home / "alerts.yml").read_text(), re.DOTALL)[1]
    assert wait_until(lambda: [seconds for seconds in query(p99) if 0 < seconds < 10])
    for program in programs:
        program.finish()


def test_prometheus_has_each_networks_rate_undiluted_layers_and_seconds_by_cause(daemon, processes, fake):
    require(shutil.which("prometheus"), "Prometheus is not installed")
    exporter = Exporter(processes)
    configuration = example(PAGE, "yaml", "scrape_configs").replace("15s", "500ms")
    query = start_prometheus(processes, configuration.replace('"board-1:9464", "board-2:9464"', f'"{exporter.place}"'))
    total = 'profiling_network_inferences_total{network="model.onnx #2"}'

    with Runtime() as runtime:
        counter = runtime.counter("network_inferences", "model.onnx #2")
        counter.add(30)
        wait_until(lambda: query(total) == [30])

        record(processes, "--timeline")
        wait_until(lambda: runtime.recording)
        for number in range(10):
            start = time.monotonic_ns() - 10**7
            layers = [Execution("conv", start, start + 10**6, backend="CUDA launch")] if number < 2 else []
            runtime.record(Execution("model.onnx #2", start, start + 10**7, layers=layers))
            counter.add()
        wait_until(lambda: query("profiling_timeline_inference_duration_seconds_count") == [10])
        wait_until(lambda: query(total) == [40])
        [rate] = query(example(PAGE, "promql", "profiling_network_inferences_total"))
        assert rate > 0
        assert query(example(PAGE, "promql", "with_layers")) == [pytest.approx(0.001)]
        assert query('profiling_timeline_layer_executions_total{backend="CUDA launch"}') == [2]
        assert "profiling_model_onnx" not in exporter.text()

    runtime, script, start = fake(), Script(), time.monotonic_ns() - 60 * 10**9
    script.run(inference(start - 10**8))
    runtime.send(script.timeline())
    collections = 'profiling_timeline_excess_seconds_total{process="fake", cause="garbage_collection"}'
    wait_until(lambda: query(collections) == [0])
    runtime.send(spiky(start, script).take())
    wait_until(lambda: query(collections) == [0.02])
    assert len(query(example(PAGE, "promql", "excess_seconds"))) >= 2
    promtool("check", "metrics", input=exporter.text())


def test_the_alerts_fire_for_the_right_boards_only(home):
    (home / "alerts.yml").write_text(example(PAGE, "yaml", "SlowInference"))
    (home / "test.yml").write_text(ALERT_TEST)
    assert "SUCCESS" in promtool("test", "rules", "test.yml")


def test_the_query_ranks_layers_across_captures(home):
    boards = ("conv", "conv-late", "tflite")
    for board in boards:
        shutil.copy(RECORDINGS / f"{board}.pipe", home / f"{board}.capture")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", example(PAGE, "sh")], check=True, env={**os.environ, "PATH": path})
    rows = [
        (board, layer, count, total) for board, _, layer, count, total, _ in duckdb.sql(example(PAGE, "sql")).fetchall()
    ]
    layers = [(board, layer) for board in boards for layer in EXPECTED[f"{board}.pipe"]["layers"]]
    layers.sort(key=lambda item: -item[1]["total_ns"])
    assert rows == [(board, x["name"], x["count"], pytest.approx(x["total_ns"] / 1e6)) for board, x in layers]
