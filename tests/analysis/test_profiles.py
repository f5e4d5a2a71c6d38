"""Arm NN's and ONNX Runtime's JSON profiles, in the forms that users have them."""

import csv
import json
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from profiling_daemon import CaptureError, load, onnx_profile
from profiling_daemon.analysis.comparison import Criteria, compare, read_run
from profiling_daemon.analysis.profiles import reader, table
from profiling_daemon.analysis.reading import read_file
from profiling_daemon.exports.table import write_csv
from tests.adapters.helpers import require_framework
from tests.adapters.onnx_models import chain, save
from tests.processes import ROOT, cli, cli_json
from tests.recorded import RECORDINGS
from tests.reports import inference_count, layer_counts, networks, report_of
from tests.viewers import perfetto

# All are as real runtimes wrote them.
SAMPLES = Path(__file__).with_name("profiles")
ARMNN_20 = SAMPLES / "armnn-20.08-neon.json"
ARMNN_23 = SAMPLES / "armnn-23.08-neon-with-graph.json"
ONNX = SAMPLES / "onnxruntime-loop.json"
ONNX_1_19 = ROOT / "tests/adapters/profiles/onnxruntime-1.19.2.json"

each_sample = pytest.mark.parametrize("sample", [ARMNN_20, ARMNN_23, ONNX], ids=lambda path: path.stem)


@pytest.fixture
def report(tmp_path):
    """Gives the report of some bytes, or of a value written as JSON."""

    def report(content):
        path = tmp_path / "profile"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return report_of(path)

    return report


def layers(result):
    [network] = networks(result)
    return {layer["name"]: layer for layer in network["layers"]}


def exported(path):
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", newline="") as text, open(text.name, "wb") as file:
        write_csv(read_file(path), file)
        return list(csv.DictReader(text))


def shapes(path, kind):
    rows = exported(path)
    names = {row["id"]: row["name"] for row in rows if row["kind"] == "layer"}
    return {names[row["parent_id"]]: row["text"] for row in rows if row["name"] == kind}


def said(result):
    return " ".join([*result["notes"], *(loss["message"] for loss in result["losses"])])


def event(name, start, duration, thread=1, category="Node", **arguments):
    if name == "model_run":
        category = "Session"
    elif category == "Node":
        name += "_kernel_time"
    return {"cat": category, "pid": 7, "tid": thread, "dur": duration, "ts": start, "name": name, "args": arguments}


def test_armnn_kernels_nest_under_named_layers():
    result = report_of(ARMNN_23)
    [network] = networks(result)
    found = layers(result)
    assert result["complete"]
    assert result["started"] is None
    assert (network["inferences"]["count"], network["inferences"]["first_ns"]) == (5, 53_550_004)
    assert network["inferences"]["rate_per_s"] == pytest.approx(4e6 / (4298979383.247 - 4298907551.393))
    pool = found["pool1"]
    assert (pool["type"], pool["backend"], pool["total_ns"]) == ("Pooling2d", "CpuAcc", 3_422_878)
    kernel = found["pool1/CpuPool2dAssemblyWrapperKernel"]
    assert (kernel["parent"], kernel["total_ns"]) == ("pool1", 2_818_596)
    assert pool["self_ns"] == 3_422_878 - 2_818_596
    assert found["fc1/CpuConvertFullyConnectedWeightsKernel"]["count"] == 1
    assert "optimising took 237 ms and loading took 129 ms" in said(result)
    assert shapes(ARMNN_23, "input_shapes")["fc1"] == "1x8x8x8, 512x10"


def test_onnx_nodes_nest_and_have_types_and_shapes():
    result = report_of(ONNX)
    found = layers(result)
    assert layer_counts(result) == {"loop": 4, "relu": 4, "inner_matmul": 12, "keep_going": 12}
    assert [found["inner_matmul"][key] for key in ("parent", "type", "backend")] == ["loop", "MatMul", "CPU"]
    for name, layer in found.items():
        events = [each for each in json.loads(ONNX.read_text()) if each["name"] == f"{name}_kernel_time"]
        assert layer["total_ns"] == 1000 * sum(each["dur"] for each in events)
    assert shapes(ONNX, "input_shapes")["loop"] == "scalar, scalar, 128x128"
    assert shapes(ONNX, "output_shapes")["relu"] == "128x128"


@each_sample
def test_self_times_add_up_to_the_inferences(sample):
    [network] = networks(report_of(sample))
    own = sum(layer["self_ns"] for layer in network["layers"])
    assert own + network["between_layers"]["total_ns"] == network["inferences"]["total_ns"]


FORMS = {
    "log": lambda data: b'Info: {"a": [1]} \xff [ok]\n' + data + b'\nInfo: "done" }]\n',
    "log on the same lines": lambda data: b"profile: " + data.strip() + b"Segmentation fault",
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "minified": lambda data: json.dumps(json.loads(data), separators=(",", ":")).encode(),
    "tabs": lambda data: json.dumps(json.loads(data), indent="\t").encode(),
    "sorted keys": lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).encode(),
}


@each_sample
@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_result(report, sample, form):
    assert report(FORMS[form](sample.read_bytes())) == report_of(sample)


@pytest.mark.parametrize("sample", [ARMNN_23, SAMPLES / "armnn-23.08-quoted-name.log", ONNX_1_19])
def test_the_sizes_of_reads_and_batches_change_nothing(report, monkeypatch, sample):
    expected = report_of(sample)
    monkeypatch.setattr(reader, "_READ_SIZE", 7)
    monkeypatch.setattr(table, "_BATCH_SIZE", 5)
    assert report(sample.read_bytes().replace(b"\n", b"\r\n")) == expected


def test_names_that_were_never_escaped():
    assert layer_counts(report_of(SAMPLES / "armnn-23.08-quoted-name.log"))['po"ol\\1'] == 3
    assert layer_counts(report_of(ONNX_1_19))['say "hi" \\n\\'] == 2


def test_each_profile_of_a_log_is_a_runtime(report):
    parts = [ARMNN_20.read_bytes(), ONNX.read_bytes()[:900], ONNX.read_bytes(), ARMNN_23.read_bytes()]
    result = report(b"\nnext\n".join(parts))
    names = [runtime["name"] for runtime in result["runtimes"]]
    assert names == ["Arm NN", "ONNX Runtime 2", "ONNX Runtime 3", "Arm NN 4"]
    assert [loss["runtime"] for loss in result["losses"]] == ["ONNX Runtime 2"]
    assert layers({"runtimes": result["runtimes"][3:]}) == layers(report_of(ARMNN_23))


def old_armnn(name, raw, *inner):
    """An event in the layout of Arm NN 19.05, which has no start times."""
    fields = [b'\t"raw": %s' % json.dumps(raw).encode(), b'\t"unit": "us"', *inner]
    return b'\t"%s": {\n%s\n\t}' % (name, b",\n".join(fields))


def old_profile(*workloads):
    inner = old_armnn(b"layer_measurements", [99, 49], *workloads)
    return b'{\n\t"ArmNN": {\n%s\n\t}\n}\n' % old_armnn(b"inference_measurements", [100, 50], inner)


def test_old_armnn_with_repeated_keys_and_stray_bytes(report, tmp_path):
    stray = old_armnn(b'NeonKernelTimer/0: \xb0"\n\x01\\U', [20, 10])
    conv = b"NeonConvolution2dWorkload_Execute"
    result = report(old_profile(old_armnn(conv, [30, 15], stray), old_armnn(conv, [40, 25])))
    assert result["complete"]
    assert {name: layer["self_ns"] for name, layer in layers(result).items()} == {
        "Convolution2d": 15_000,
        'Convolution2d/\ufffd"\n\x01\\U': 30_000,
        "Convolution2d (2)": 65_000,
    }
    assert networks(result)[0]["inferences"]["rate_per_s"] is None
    assert "no start times" in said(result)
    assert {row["start_ns"] + row["unix_ns"] for row in exported(tmp_path / "profile")} == {""}


def test_timers_of_only_zeros_are_not_measured(report):
    kernel = old_armnn(b"OpenClKernelTimer/0: gemm GWS[8,8,1]", [0, 0])
    result = report(old_profile(old_armnn(b"ClConvolution2dWorkload_Execute", [30, 15], kernel)))
    assert [(layer["backend"], layer["self_ns"]) for layer in layers(result).values()] == [("GpuAcc", 45_000)]
    assert "not measured, and so not listed: 1 timer" in said(result)

    result = report([event("quick", 11, 0), event("slow", 11, 5), event("model_run", 10, 9)])
    assert [(name, layer["parent"]) for name, layer in layers(result).items()] == [("slow", None)]
    assert "not measured, and so not listed: 1 layer" in said(result)

    no_armnn_times = re.sub(rb"\d+\.\d{6}", b"0.0", ARMNN_20.read_bytes())
    no_onnx_times = re.sub(rb'"dur" :\d+', b'"dur" :0', ONNX.read_bytes())
    for result in map(report, (no_armnn_times, no_onnx_times)):
        assert not networks(result)
        assert "not measured" in said(result)


def test_a_gpus_kernels_may_outlast_their_layer(report):
    kernel = old_armnn(b"OpenClKernelTimer/0: gemm GWS[8,8,1] LWS[4,1,1]", [60, 30])
    result = report(old_profile(old_armnn(b"ClConvolution2dWorkload_Execute", [3, 2], kernel)))
    own = {name: layer["self_ns"] for name, layer in layers(result).items()}
    assert own == {"Convolution2d": 0, "Convolution2d/gemm": 90_000}
    assert "only queued them" in said(result)

    kernel = event("sgemm", 14, 20, -1, "Kernel", parent_name="conv_kernel_time")
    result = report([event("model_run", 10, 40), event("conv", 11, 5, provider="CUDAExecutionProvider"), kernel])
    found = layers(result)
    assert (found["conv/sgemm"]["parent"], found["conv/sgemm"]["total_ns"]) == ("conv", 20_000)
    assert found["conv"]["self_ns"] == 3000
    assert "only queue its kernels" in said(result)


def test_values_that_armnn_shifted_after_the_first_inference_are_put_back(report):
    profile = json.loads(ARMNN_23.read_text())
    workloads = profile["ArmNN"]["inference_measurements_#17"]["Execute_#20"]
    workload = workloads["fc1_NeonFullyConnectedWorkload_Execute_#28"]
    lists = [timer["raw"] for timer in workload.values() if isinstance(timer, dict)]
    later = [values[1:] for values in lists[2:]] + [[], []]
    for values, rest in zip(lists, later, strict=True):
        values[1:] = rest
    assert report(profile) == report_of(ARMNN_23)


@pytest.mark.parametrize("value", [b"", b"null,", b'"x",', b"-1,"])
def test_a_timer_that_lacks_a_number_is_a_loss(report, value):
    result = report(ARMNN_23.read_bytes().replace(b"282.479000,", value))
    assert layers(report_of(ARMNN_23)).keys() - layers(result).keys() == {"pool1/CpuPool2dAssemblyWrapperKernel"}
    assert not result["complete"]


@pytest.mark.parametrize("number", [b"34214,432000", b"34.214,432000", b"34,214.432000"])
def test_a_locales_number_is_refused_and_not_read_as_two(report, number):
    with pytest.raises(CaptureError, match=f"{number.decode()}, .*LC_ALL=C"):
        report(ARMNN_20.read_bytes().replace(b"34214.432000", number))


def test_an_event_that_makes_no_sense_is_a_loss(report):
    events = [event("a", 11, 2), event("b", None, 2), event("c", 15, 1, category="node"), event("model_run", 10, 9)]
    assert "2 events could not be understood" in said(report(events))


def test_armnn_cut_anywhere_gives_whole_layers_and_says_so(report):
    data = ARMNN_20.read_bytes()
    whole = layers(report_of(ARMNN_20))
    for end in range(1500, len(data) - 10, 331):
        result = report(data[:end] + b"Killed\n")
        assert "cut short" in said(result)
        assert inference_count(result) == 5
        assert all(layer["total_ns"] == whole[name]["total_ns"] for name, layer in layers(result).items())
    assert len(layers(result)) >= len(whole) - 1


@pytest.mark.parametrize("by_start", [False, True])
def test_onnx_cut_anywhere_counts_only_whole_runs(report, by_start):
    events = json.loads(ONNX.read_text())
    data = json.dumps(sorted(events, key=lambda each: each["ts"]) if by_start else events).encode()
    seen = set()
    for end in range(400, len(data) - 1, 701):
        result = report(data[:end])
        assert "cut short" in said(result)
        runs = inference_count(result)
        seen.add(runs)
        if runs:
            assert layer_counts(result) == {
                "loop": runs,
                "relu": runs,
                "inner_matmul": 3 * runs,
                "keep_going": 3 * runs,
            }
    assert seen == {0, 1, 2, 3}


def test_the_limit_of_events(report, monkeypatch):
    events = json.loads(ONNX.read_text())
    monkeypatch.setattr(onnx_profile, "EVENT_LIMIT", len(events) - 1)
    result = report(events[:-1])
    assert (inference_count(result), layer_counts(result)["relu"]) == (3, 3)
    assert "recording stopped at the limit" in said(result)
    assert "no whole run: 8 events" in said(result)

    monkeypatch.setattr(onnx_profile, "EVENT_LIMIT", 9)
    result = report(events[:9])
    assert (inference_count(result), layer_counts(result)["inner_matmul"]) == (0, 2)
    assert "no run is whole" in said(result)


def test_workers_nodes_overlap_and_join_a_run_that_is_not_over(report):
    runs = [event("model_run", 10, 90), event("model_run", 12, 3, thread=2)]
    result = report([event("a", 20, 40, thread=3), event("b", 30, 40, thread=4), *runs])
    assert layer_counts(result) == {"a": 1, "b": 1}
    assert networks(result)[0]["between_layers"]["total_ns"] == 40_000


def test_real_runs_from_several_threads(tmp_path):
    require_framework("onnx", "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(save(tmp_path / "chain.onnx", chain(5).replace("[4]", "[20000]")), options)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(None, {"v0": np.ones(20000, np.float32)}), range(40)))
    result = report_of(Path(session.end_profiling()))
    assert inference_count(result) == 40
    assert [(layer["count"], layer["parent"]) for layer in layers(result).values()] == [(40, None)] * 5


def test_a_profile_without_inferences_says_why(report):
    graph = json.loads(ARMNN_23.read_text())["ArmNN"]["Graph"]
    assert "only the graph" in said(report({"ArmNN": {"Graph": graph}}))
    text = said(report_of(SAMPLES / "armnn-23.08-asynchronous.log"))
    assert "asynchronous Execute" in text
    assert "--timeline" not in text


@pytest.mark.parametrize(
    "content",
    [
        [{"cat": "cpu_op", "ph": "X", "name": "aten::add", "pid": 1, "tid": 1, "ts": 1, "dur": 1}],
        {"traceEvents": [{"ph": "X", "name": "model_run", "ts": 1, "dur": 1}]},
        {"ArmNN": {"version": 33}},
        [],
    ],
)
def test_other_json_is_refused(report, content):
    with pytest.raises(CaptureError, match=r"JSON profile .* is not one"):
        report(content)


def test_our_own_report_and_an_empty_file_are_refused(report):
    with pytest.raises(CaptureError, match="Reports and other tools' traces do not open"):
        report(report_of(ARMNN_23))
    with pytest.raises(CaptureError, match=r"is empty.*end_profiling"):
        report(b"")


@pytest.mark.parametrize("sample", [ONNX, RECORDINGS / "version-1.capture"])
def test_a_pipe_is_read_once(sample):
    with subprocess.Popen(["cat", sample], stdout=subprocess.PIPE) as cat:
        assert report_of(Path(f"/dev/fd/{cat.stdout.fileno()}")) == report_of(sample)


def test_diff_pairs_the_layers_of_two_profiles(home):
    slower = json.loads(ONNX.read_text())
    for each in slower:
        each.update(ts=3 * each["ts"], dur=3 * each["dur"])
    (home / "slower.json").write_text(json.dumps(slower))
    [network] = cli_json("diff", ONNX, home / "slower.json")["networks"]
    [matmul] = [layer for layer in network["layers"] if layer["name"] == "inner_matmul"]
    assert matmul["new_p50_ns"] == 3 * matmul["old_p50_ns"]


def without_kernel_times(data):
    def zeroed(timer):
        return re.sub(rb"\d+\.\d{6}", b"0.000000", timer[0])

    return re.sub(rb"KernelTimer.*?\]", zeroed, data, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("sample", "damage", "name"),
    [
        (ARMNN_20, without_kernel_times, "Convolution2d/NEIm2ColKernel"),
        (ARMNN_20, lambda data: data[:7000], "Softmax"),
        (ONNX, lambda data: re.sub(rb'"dur" :\d+(?=.*"relu_)', b'"dur" :0', data), "relu"),
        (ONNX, lambda data: data[:4000], "inferences"),
    ],
)
def test_diff_takes_nothing_for_removed_that_was_not_measured(tmp_path, sample, damage, name):
    (tmp_path / "damaged").write_bytes(damage(sample.read_bytes()))
    sides = [read_run(sample), read_run(tmp_path / "damaged")]
    for old, new in (sides, reversed(sides)):
        [network] = compare([old], [new], Criteria())["networks"]
        statuses = {row.get("name", "inferences"): row["status"] for row in (network["inferences"], *network["layers"])}
        assert statuses[name] == "unmeasured"
        assert not {"added", "removed"} & set(statuses.values())


def test_every_command_says_what_was_not_measured(home):
    path = home / "zeros.json"
    path.write_bytes(without_kernel_times(ARMNN_20.read_bytes()))
    note = "Arm NN: not measured, and so not listed: 9 timers"
    compared = cli("diff", ARMNN_23, path)
    assert note in compared.stderr
    assert "optimising" not in compared.stderr
    assert note in cli("export", path, "-o", "zeros.csv").stderr
    loaded = load(path)
    assert note in said(loaded.report)
    assert loaded.table()["duration_ns"].min() > 0


def test_perfetto_nests_kernels(home):
    with perfetto(ARMNN_23) as query:
        rows = query(
            "select s.id from slice s join slice p on s.parent_id = p.id "
            "where s.name = 'pool1/CpuPool2dAssemblyWrapperKernel' and p.name = 'pool1' and s.depth = 2"
        )
    assert len(rows) == 5
