"""What a user does with an install. It imports only visionkern and its runtime dependencies.

`python user.py JOB...`, in a folder that the `workspace` fixture filled, writes each job's outcome to
outcomes.json: what it gave, or the line that stopped it.
"""

import contextlib
import io
import json
import runpy
import subprocess
import sys
import urllib.request
from base64 import b64encode
from pathlib import Path

import visionkern as vk
from visionkern.apps import cli
from visionkern.ops import backend

PHOTO = "coffee.jpg"
_FALCON = {"image_size": 96, "min_image_size": 32, "max_new_tokens": 12}
REQUESTS = {
    "florence2": (None, {"task": "caption", "max_new_tokens": 12}),
    "florence2-adapter": (None, {"task": "caption", "max_new_tokens": 12}),
    "falcon-perception": ("cup", {"task": "segment", **_FALCON}),
    "falcon-ocr": (None, _FALCON),
    "yolo-world.pt": (None, {"image_size": 320, "threshold": 0.02, "max_detections": 5}),
    "detr": (None, {"threshold": 0}),
    "grounder": (["red square"], {"threshold": 0}),
    "cpt": ("the cup", {"regions": [[0, 0, 300, 400], [300, 0, 600, 400]]}),
}


def command(line):
    """What it printed. A failure raises what it said."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as said:
        status = cli.main(line.split())
    if status:
        raise OSError(said.getvalue())
    return out.getvalue()


def predictions():
    return {
        name: vk.load(name, device="cpu").predict(PHOTO, prompt, **options).to_dict()
        for name, (prompt, options) in REQUESTS.items()
    }


def main_job():
    with contextlib.redirect_stdout(io.StringIO()) as demo:
        runpy.run_path("demo.py")
    return {
        "package": vk.__file__,
        "backends": backend.available(),
        "demo": demo.getvalue(),
        "doctor": command("doctor"),
        "run": json.loads(command(f"run {PHOTO} --model detr --out pictures")),
        "label": json.loads(command("label data/images --model detr --threshold 0 --out labels.json")),
        "eval": json.loads(command("eval data/val.json --model grounder")),
        "predictions": predictions(),
    }


def cpt():
    prompt, options = REQUESTS["cpt"]
    return len(vk.cpt.CPT(vk.cpt.ViltScorer("vilt")).predict(PHOTO, prompt, **options).boxes) > 0


def evaluate():
    figures = json.loads(command("eval data/val.json --model grounder --metric f1 --threshold 0"))
    return "F1" in figures and vk.metrics.character_error_rate(["cat"], ["cart"]) == 0.25


def export():
    return "boxes" in json.loads(command("export --model detr --image-size 96 --out detr.onnx"))


def layout():
    return len(vk.load("falcon-ocr").predict(PHOTO, layout="layout", threshold=0, **_FALCON).texts) > 0


def pdf():
    return json.loads(command("label pages.pdf --model detr --out pages.jsonl"))["images"] == 2


def plot():
    command("bench add_norm --dtype float32 --seconds 0.01 --roofline roofline.png")
    return Path("roofline.png").read_bytes().startswith(b"\x89PNG")


def ray():
    return json.loads(command("label data/images --model detr --ray --out ray.jsonl"))["images"] == 6


def serve():
    arguments = [sys.executable, "-I", "-m", "visionkern", "serve", "--model", "detr", "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stderr.readline()).startswith("serving"):
                raise OSError(line + server.stderr.read())
            body = json.dumps({"image": {"base64": b64encode(Path(PHOTO).read_bytes()).decode()}}).encode()
            address, headers = f"{line.split()[-1]}v1/predictions", {"Content-Type": "application/json"}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(urllib.request.Request(address, body, headers), timeout=60) as reply:
                return json.load(reply)["image_width"] == 600
        finally:
            server.terminate()


def supervision():
    return len(vk.load("detr").predict(PHOTO, threshold=0).to_supervision()) == 40


def text():
    model = vk.load("yolo-world.pt", text_encoder="clip")
    found = model.predict(PHOTO, "a dog beside a spoon", task="ground", image_size=96, threshold=0)
    flags = "--model detr --clip clip --threshold 0 --image-threshold 0 --out captioned.json"
    return bool(found.spans) and json.loads(command(f"label . --captions captions.csv {flags}"))["boxes"] > 0


def track():
    return "track_ids" in command("run clip.mp4 --model detr --track --out seen.mp4")


def train():
    short = "--steps 2 --batch-size 2 --image-size 96"
    command(f"train data --model florence-2-tiny --from-scratch --out new {short}")
    command(f"train data --model new --lora 2 --out tuned {short}")
    last = command(f"train data --model dq-detr --detr detr --text-encoder roberta --out dq {short}")
    return json.loads(last)["step"] == 2


def video():
    return json.loads(command("label clip.mp4 --model detr --out clip.jsonl"))["images"] == 3


EXTRAS = {
    job.__name__: job
    for job in (cpt, export, layout, pdf, plot, ray, serve, supervision, text, track, train, video)
}
EXTRAS["eval"] = evaluate

if __name__ == "__main__":
    outcomes = {}
    for name in sys.argv[1:]:
        try:
            outcomes[name] = (EXTRAS | {"main": main_job})[name]()
        except (ImportError, OSError) as error:
            outcomes[name] = str(error).strip()
    Path("outcomes.json").write_text(json.dumps(outcomes))
