"""What each command's `--help` ends with."""

EXAMPLES = {
    "run": (
        'photos --prompt car --prompt "traffic light" --out seen',
        "clip.mp4 --model detr-resnet-50 --track --out seen.mp4",
        "report.pdf --model falcon-ocr --out report.md",
        "aerial.tif --model yolo-world-s --prompt boat --tile 640",
    ),
    "eval": ("instances_val.json --model detr-resnet-50", "data.yaml --split test --model my-model/best"),
    "label": (
        "photos --model detr-resnet-50 --out labels.json",
        "clip.mp4 --every 10 --prompt helmet --out helmets",
    ),
    "serve": ("--model detr-resnet-50", "--model falcon-ocr --host 0.0.0.0 --api-key SECRET"),
    "train": (
        "data.yaml --model detr-resnet-50 --out my-model --patience 5",
        "pairs.jsonl --model florence-2-base --lora 8 --out my-lora",
    ),
    "export": (
        "--model my-model/best --out model.onnx",
        "--model yolo-world-s --prompt bus --nms --out buses.onnx",
    ),
    "bench": ("--quick", "--model detr-resnet-50"),
    "doctor": ("--device cpu", "--json"),
}
