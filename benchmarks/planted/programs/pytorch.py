"""distilgpt2 on two threads, with requests on stdin. It makes no span, so all that is known comes from the adapter."""

import json
import sys
import time

import torch
from transformers import AutoModel

from benchmarks.planted.programs.trouble import Trouble


def main():
    torch.set_num_threads(2)
    model = AutoModel.from_pretrained("distilbert/distilgpt2")
    trouble = Trouble()
    request = {}

    def before_block(block, inputs):
        trouble.make(request["plant"], work=lambda: block.mlp(inputs[0]))

    model.h[2].register_forward_pre_hook(before_block)
    print("ready", flush=True)
    with torch.inference_mode():
        for line in sys.stdin:
            request.update(json.loads(line))
            ids = torch.arange(request["tokens"]).unsqueeze(0)
            start = time.monotonic()
            model(ids)
            print(time.monotonic() - start, flush=True)


if __name__ == "__main__":
    main()
