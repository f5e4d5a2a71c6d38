"""Classifies images with ResNet-50. It knows nothing of the profiler.

pip install torch transformers
profiling-daemon run -- python examples/resnet.py
"""

import torch
from transformers import AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
with torch.inference_mode():
    for _ in range(20):
        image = torch.rand(1, 3, 224, 224)
        label = model(image).logits.argmax().item()
print("The last image looks like:", model.config.id2label[label])
