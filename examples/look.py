"""Asks SmolVLM about a picture, and shows on it where the answer's attention went."""

import argparse
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

import jaxgen


def drawing() -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (512, 512), "white"))
    pen.ellipse((40, 50, 220, 230), "red")
    pen.rectangle((300, 290, 470, 460), "blue")
    return image


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="by default, a red circle and a blue square")
    parser.add_argument("questions", nargs="*", default=["What colour is the circle?", "What colour is the square?"])
    parser.add_argument("--plot", default="look.png")
    args = parser.parse_args(argv)

    pipe = jaxgen.Pipeline.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", vision=True)
    pipe.processor.image_processor.do_image_splitting = False  # One tile, so that its tokens make one grid.
    image = drawing() if args.image is None else Image.open(args.image)
    parts = ([{"type": "image", "image": image}, {"type": "text", "text": text}] for text in args.questions)
    out = pipe([[{"role": "user", "content": own}] for own in parts], max_new_tokens=8, output_attentions=True)

    figure = Figure(figsize=(3.5 * len(args.questions), 4.2), layout="constrained")
    panels = figure.subplots(1, len(args.questions), squeeze=False)[0]
    for panel, question, (answer,) in zip(panels, args.questions, out.generations, strict=True):
        print(question, answer.text.strip())
        places = np.flatnonzero(np.array(answer.prompt_tokens) == pipe.model.image_token_id)
        weights = answer.attention[..., places]  # [tokens, layers, heads, places]
        # The later half of the layers: the earlier ones look at the same few places whatever is asked.
        grid = weights[:, weights.shape[1] // 2 :].mean(axis=(0, 1, 2)).reshape(math.isqrt(len(places)), -1)
        panel.imshow(image, extent=(0, 1, 1, 0))
        # The last place draws attention whatever it shows, so it does not set the scale.
        shade = 1 - np.minimum(grid / grid.ravel()[:-1].max(), 1)
        panel.imshow(shade[..., None] * (0, 0, 0, 0.85), extent=(0, 1, 1, 0))
        panel.set_title(f"{question}\n{answer.text.strip()}", fontsize=10, parse_math=False)
        panel.set_axis_off()
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
