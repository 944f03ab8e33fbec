"""The README's chart: how many times as fast as each peer, where both gave the same answer."""

from html import escape

COLOURS = {"float32": "#2563eb", "bfloat16": "#d97706"}
WIDTH, LEFT, RIGHT, LINE = 760, 330, 50, 19
COMPILERS = "torch.compile", "OpenVINO", "ONNX Runtime"


def bars(figures):
    """By heading, each bar's label, dtype and ratio."""
    rows = sorted(figures["models"]["rows"], key=lambda row: row["model"])
    rows.append(figures["falcon"]["rows"][0] | {"model": "Falcon Perception", "peer": "its own engine"})
    whole = [(f"{x['model']} / {x['peer']}", x["dtype"], x["ratio ×"]) for x in rows if x["same answer"]]
    networks = []
    for row in figures["networks"]["rows"]:
        peers = [(row[f"{peer} ×"], peer) for peer in COMPILERS if f"{peer} ×" in row]
        if peers and row["dtype"] == "float32":  # only there are the outputs compared
            networks.append((f"{row['network']} / {min(peers)[1]}", row["dtype"], min(peers)[0]))
    return {
        "Whole predictions, against the official stack": whole,
        f"Networks, against the fastest of {', '.join(COMPILERS)}": networks,
    }


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def drawn(figures):
    groups, parts, y = bars(figures), [], 0
    unit = (WIDTH - LEFT - RIGHT) / max(ratio for group in groups.values() for *_, ratio in group)
    for heading, group in groups.items():
        parts.append(text(12, y := y + 26, heading, 'font-weight="bold"'))
        top = y + 6
        for label, dtype, ratio in group:
            parts.append(text(LEFT - 8, y := y + LINE, label, 'text-anchor="end"'))
            size = f'width="{ratio * unit:.0f}" height="14"'
            parts.append(f'<rect x="{LEFT}" y="{y - 12}" {size} fill="{COLOURS[dtype]}"/>')
            parts.append(text(LEFT + max(ratio, 1) * unit + 5, y, f"{ratio:.1f}×"))
        parts.append(f'<path d="M{LEFT + unit:.0f} {top}V{y + 4}" stroke="#111" stroke-dasharray="3"/>')
    for place, dtype in enumerate(dict.fromkeys(bar[1] for group in groups.values() for bar in group)):
        parts.append(text(12 + 80 * place, y + 28, f"■ {dtype}", f'fill="{COLOURS[dtype]}"'))
    note = f"dashes: the peer's speed. {figures['models']['machine']}"
    parts.append(text(WIDTH - 12, y + 28, note, 'text-anchor="end" fill="#555"'))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 40}"'
    frame += ' font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
