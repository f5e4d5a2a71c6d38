"""Shares by type on real models, against `torch.profiler`.

Both watch the same calls, so a busy machine stretches the times of both alike.
"""

import pytest

from tests.adapters.helpers import networks_by_name, require_framework

PROGRAM = """
import gc; gc.disable()  # it would take a third of the imports' time
import collections, json, torch, transformers

torch.set_num_threads(1)

def operator_shares(model, run):
    '''Each operator's share of the time in the model's calls.'''
    marks = []
    model.register_forward_pre_hook(lambda *_: marks.append(torch.profiler.record_function("call").__enter__()))
    model.register_forward_hook(lambda *_: marks.pop().__exit__(None, None, None))
    with torch.profiler.profile() as profiler, torch.inference_mode():
        run()
    profiler.export_chrome_trace("trace.json")  # many times faster than `profiler.events()`
    times = collections.Counter()
    with open("trace.json") as file:
        for event in json.load(file)["traceEvents"]:
            times[event["name"]] += event.get("dur", 0)
    return {name: time / times["call"] for name, time in times.items()}

resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
image = torch.rand(1, 3, 224, 224)
prompts = torch.arange(64).view(8, 8)  # a batch, so that the profiler's own cost in each module is small
with torch.profiler.profile(), torch.profiler.record_function("warm-up"):
    pass
print(json.dumps([
    operator_shares(resnet, lambda: [resnet(image) for _ in range(10)]),
    operator_shares(gpt, lambda: gpt.generate(prompts, min_new_tokens=10, max_new_tokens=10, do_sample=False)),
]))
gc.freeze()  # nor need it run at the exit
"""

# The operator of each type of module. In its model, none of these runs inside another.
RESNET = {
    "Conv2d": "aten::conv2d",
    "BatchNorm2d": "aten::batch_norm",
    "ReLU": "aten::relu",
    "MaxPool2d": "aten::max_pool2d",
}
GPT = {"Conv1D": "aten::addmm", "Linear": "aten::linear", "LayerNorm": "aten::layer_norm"}


def test_shares_by_type_agree_with_pytorchs_profiler(profiled):
    require_framework("torch", "transformers")
    report = profiled(PROGRAM, timeout=170)
    found = networks_by_name(report)
    counts = {name: network["inferences"]["count"] for name, network in found.items()}
    assert counts == {"ResNetForImageClassification": 10, "GPT2LMHeadModel": 10}
    for name, operators, theirs in zip(
        ("ResNetForImageClassification", "GPT2LMHeadModel"), (RESNET, GPT), report["result"], strict=True
    ):
        ours = {item["type"]: item["share"] for item in found[name]["types"]}
        expected = {kind: theirs[operator] for kind, operator in operators.items()}
        print(name, {kind: (ours[kind], share) for kind, share in expected.items()})
        assert sum(expected.values()) > 0.7
        # A module's time also has the Python around its operator.
        assert {kind: ours[kind] for kind in operators} == pytest.approx(expected, abs=0.05)
