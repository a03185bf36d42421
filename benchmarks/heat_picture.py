"""Draw docs/heat-map.jpg: a one-class model of washers that this script draws itself."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

import demur
from demur.runtime.heat import laid_over

SIDE = 224
random = np.random.default_rng(0)


def washer(fault=None):
    down, across = np.mgrid[:SIDE, :SIDE] - SIDE / 2 + random.uniform(-6, 6, (2, 1, 1))
    radius, angle = np.hypot(down, across), np.arctan2(down, across)
    rings = np.interp(radius, np.arange(200), random.normal(0, 6, 200))
    metal = 170 + rings + 25 * np.cos(2 * angle + random.uniform(0, 6))
    is_metal = np.clip(np.minimum(radius - 38, 92 - radius), 0, 1)
    grey = is_metal * metal + (1 - is_metal) * 45 + random.normal(0, 3, radius.shape)
    image = Image.fromarray(grey.clip(0, 255).astype(np.uint8)).convert("RGB")
    if fault == "crack":
        ImageDraw.Draw(image).line([(150, 70), (158, 66), (161, 57), (172, 50)], (70, 70, 70), 2)
    if fault == "stain":
        ImageDraw.Draw(image).ellipse([58, 146, 76, 160], (140, 105, 70))
    return image.filter(ImageFilter.GaussianBlur(0.6))


def main():
    model = demur.train([washer() for _ in range(60)], one_class=True)
    tested, sheet = [washer(), washer("crack"), washer("stain")], Image.new("RGB", (3 * SIDE, SIDE))
    for place, heat_map in enumerate(model.heat_maps(tested)):
        shown = model.preprocess.whole(tested[place])
        sheet.paste(laid_over(heat_map, shown), (place * SIDE, 0))
    sheet.save(Path(__file__).parents[1] / "docs" / "heat-map.jpg", quality=88)


if __name__ == "__main__":
    main()
