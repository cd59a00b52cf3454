"""Time and memory to load generated annotations as large as VQA v2's training set, and a tenth of that."""

import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import in_fresh_process, resident_mb
from fedaim.data.annotations.readers import Reader

QUESTIONS, IMAGES = 444_000, 82_783


def write_files(folder: Path, questions: int, images: int) -> None:
    rng, words = random.Random(0), [f"word{i}" for i in range(20_000)]
    ids = [{"image_id": i * images // questions, "question_id": i} for i in range(questions)]
    asked = [{**pair, "question": " ".join(rng.choices(words, k=6)) + "?"} for pair in ids]
    (folder / "questions.json").write_text(json.dumps({"questions": asked}))
    with (folder / "annotations.json").open("w") as file:
        for i, pair in enumerate(ids):
            given = rng.choices(rng.choices(words, k=3), k=10)
            answers = [{"answer": a, "answer_confidence": "yes", "answer_id": n} for n, a in enumerate(given, 1)]
            kinds = {"question_type": "what is", "answer_type": "other", "multiple_choice_answer": given[0]}
            file.write((", " if i else '{"annotations": [') + json.dumps({**kinds, "answers": answers, **pair}))
        file.write("]}")


def load(folder: str) -> tuple[int, float, float]:
    started = time.perf_counter()
    samples = Reader("vqa").read([Path(folder) / "questions.json"])
    return sum(len(sample.references) for sample in samples), time.perf_counter() - started, resident_mb(peak=True)


def load_json(folder: str) -> tuple[int, float, float]:
    started = time.perf_counter()
    _, answers = (json.loads((Path(folder) / f"{half}.json").read_bytes()) for half in ("questions", "annotations"))
    count = sum(len(annotation["answers"]) for annotation in answers["annotations"])
    return count, time.perf_counter() - started, resident_mb(peak=True)


def main() -> None:
    for share in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), QUESTIONS // share, IMAGES // share)
            for label, *call in [
                ("json.loads alone", "load_json", folder),
                ("fedaim", "load", folder),
            ]:
                answers, seconds, memory = in_fresh_process("benchmarks.readers", *call)
                print(f"{answers:9,} answers  {label:26} {seconds:5.1f} s {memory:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
