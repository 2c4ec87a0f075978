"""Ten drawn pictures, each with a question: python benchmarks/pictures.py FOLDER"""

import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont


def word(text, size):
    font = ImageFont.load_default(size)
    return lambda pen: pen.text((320, 240), text, "black", font, anchor="mm")


def dots(pen):
    for x in (60, 250, 440):
        pen.ellipse((x, 170, x + 140, 310), "green")


def house(pen):
    pen.rectangle((0, 380, 640, 480), "green")
    pen.rectangle((200, 220, 440, 400), "orange", "black")
    pen.polygon([(170, 220), (470, 220), (320, 90)], "brown")
    pen.rectangle((295, 310, 345, 400), "black")
    pen.rectangle((220, 250, 270, 300), "lightblue", "black")


def face(pen):
    pen.ellipse((140, 60, 500, 420), "yellow", "black", 5)
    pen.ellipse((235, 160, 275, 210), "black")
    pen.ellipse((365, 160, 405, 210), "black")
    pen.arc((220, 200, 420, 360), 20, 160, "black", 8)


def bars(pen):
    pen.line([(80, 40), (80, 420), (600, 420)], "black", 4)
    for n, height in enumerate((100, 220, 160, 340)):
        pen.rectangle((120 + 120 * n, 420 - height, 200 + 120 * n, 418), "steelblue")


def flag(pen):
    pen.rectangle((0, 0, 213, 480), "navy")
    pen.rectangle((427, 0, 640, 480), "red")


PICTURES = {
    "circle": ("What is this?", lambda pen: pen.ellipse((170, 90, 470, 390), "red")),
    "square": (
        "What colour is the square?",
        lambda pen: pen.rectangle((190, 110, 450, 370), "blue"),
    ),
    "triangle": (
        "What shape is this?",
        lambda pen: pen.regular_polygon((320, 270, 190), 3, 0, "black"),
    ),
    "word": ("What does the text say?", word("HELLO", 130)),
    "number": ("What number is shown?", word("42", 260)),
    "dots": ("How many circles are there?", dots),
    "house": ("What is this?", house),
    "face": ("Is the face happy or sad?", face),
    "bars": ("What kind of chart is this?", bars),
    "flag": ("Which colours are in this picture?", flag),
}


def draw(folder):
    """Returns each picture's path and question."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, paint) in PICTURES.items():
        paint(ImageDraw.Draw(picture := Image.new("RGB", (640, 480), "white")))
        picture.save(folder / f"{name}.jpg", quality=92)
    return {str(folder / f"{name}.jpg"): question for name, (question, _) in PICTURES.items()}


if __name__ == "__main__":
    print(json.dumps(draw(Path(sys.argv[1])), indent=2))
