"""Filters and draws DETR's detections with supervision."""

from pathlib import Path

import supervision as sv

import visionkern as vk

photo = vk.load_image(Path(__file__).with_name("coffee.jpg"))  # by Rachel Michetti (CC0)
detections = vk.load("detr-resnet-50").predict(photo, ["cup", "spoon"]).to_supervision()
detections = detections[detections.confidence > 0.9]
print(*detections["class_name"])

Path("out").mkdir(exist_ok=True)
sv.LabelAnnotator().annotate(sv.BoxAnnotator().annotate(photo, detections), detections).save(
    "out/supervision.png"
)
