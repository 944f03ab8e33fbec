"""Finds the objects in a photo with DETR's real weights, and writes the annotated picture."""

import time
from pathlib import Path

import visionkern as vk
from visionkern.ops import backend

photo = Path(__file__).with_name("coffee.jpg")  # by Rachel Michetti, released to the public domain (CC0)
model = vk.load("detr-resnet-50")

start = time.perf_counter()
result = model.predict(photo, threshold=0.9)
seconds, processor = time.perf_counter() - start, backend.processor_for(model.device)
kernels = f"visionkern's kernels for {processor.name}" if processor else "plain PyTorch"
print(f"\nDETR found {len(result.boxes)} objects in {seconds:.2f} s, with {kernels}:")
for label, score, box in zip(result.labels, result.scores, result.boxes, strict=True):
    print(f"  {label:14} {score:.2f}  {box.round().int().tolist()}")

picture = Path("out/demo.png")
picture.parent.mkdir(exist_ok=True)
result.plot().save(picture)
print(f"The picture is {picture}\n")
