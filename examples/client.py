"""Asks a running `visionkern serve` about an image.

python examples/client.py photo.jpg cup spoon
"""

import argparse
import base64
import os
from pathlib import Path

import httpx

parser = argparse.ArgumentParser()
parser.add_argument("image", type=Path)
parser.add_argument("names", nargs="*")
parser.add_argument("--url", default="http://127.0.0.1:7860")
args = parser.parse_args()

request = {"image": {"base64": base64.b64encode(args.image.read_bytes()).decode()}, "query": args.names}
key = {"X-API-Key": os.environ.get("VISIONKERN_API_KEY", "")}
response = httpx.post(f"{args.url}/v1/predictions", json=request, headers=key, timeout=300)
if response.is_error:
    raise SystemExit(response.json()["detail"])

reply = response.json()
for found in reply["masks"]:
    print(found["label"], [round(x) for x in found["bbox"]])
print(f"{reply['total_time_ms']:.0f} ms")
