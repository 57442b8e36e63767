"""Draw the README's chart from a report of `accelops bench`: python ci/chart.py REPORT >docs/speed.svg"""

import json
import math
import statistics
import sys
from html import escape
from pathlib import Path

LEFT, DECADE, LINE = 130, 290, 40  # in pixels
COLOURS = {"forward": "#2f6fb3", "forward+backward": "#8db8e3"}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def main(report: str) -> None:
    results = [each for each in json.loads(Path(report).read_bytes())["results"] if each["op"] != "conv2d_gradfix"]
    families = list(dict.fromkeys(each["family"] for each in results))
    bottom = 36 + LINE * len(families)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 26}" font-family="sans-serif"')
    print('font-size="13"><rect width="100%" height="100%" fill="#fff"/>')
    for ratio in 1, 2, 5, 10, 20, 50:
        x = LEFT + DECADE * math.log10(ratio)
        print(f'<path d="M{x:.0f} 30V{bottom}" stroke="#dde1e6"/>', text(x, bottom + 16, f"{ratio}x", "middle"))
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 100 * index
        print(f'<rect x="{x}" y="9" width="12" height="12" fill="{colour}"/>', text(x + 17, 20, name))
        for place, family in enumerate(families):
            rows = [each for each in results if (each["family"], each["pass"]) == (family, name)]
            mean = statistics.geometric_mean(row["peers"][0]["ratio"] for row in rows)
            y, width = 36 + LINE * place + 16 * index, DECADE * math.log10(mean)
            print(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="14" fill="{colour}"/>')
            print(text(LEFT + width + 5, y + 12, f"{mean:.1f}x"))
    print(*(text(LEFT - 8, 56 + LINE * index, family, "end") for index, family in enumerate(families)), "</svg>")


if __name__ == "__main__":
    main(*sys.argv[1:])
