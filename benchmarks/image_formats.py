"""Trains on one share of the radiology set as JPEG files, as DICOM and as Parquet, and compares test accuracy.

The DICOM files hold 12-bit values under a rescaling and a window. Half of the grey ones are MONOCHROME1, and two in
three are compressed. The Parquet files hold the JPEG bytes, once for each question, as Hugging Face's VQA sets do.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow
import pydicom
from PIL import Image
from pyarrow import parquet

import fedaim
from fedaim.data.dataset import load_dataset
from fedaim.data.images.loading import load_image
from fedaim.data.samples import Dataset
from fedaim.settings.data import DataSettings

SYNTAXES = (None, pydicom.uid.RLELossless, pydicom.uid.JPEG2000Lossless)
SITE = 'topology = "hfl"\n[[clients]]\nname = "a"\ntask = "vqa"\ndecoder = "butd"\nimages = {}\n'


def write_scan(jpeg: Path, path: Path, number: int) -> None:
    rgb, scan = np.asarray(Image.open(jpeg).convert("RGB")), pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, f"1.2.3.{number}"
    if np.ptp(rgb, axis=2).max() > 16:
        scan.set_pixel_data(rgb, "RGB", 8, generate_instance_uid=False)
    else:
        grey, is_inverse = np.asarray(Image.open(jpeg).convert("L"), np.uint16), number % 2
        stored = 500 + 8 * (255 - grey if is_inverse else grey)
        scan.set_pixel_data(stored, f"MONOCHROME{2 - is_inverse}", 12, generate_instance_uid=False)
        scan.RescaleSlope, scan.RescaleIntercept, scan.WindowCenter, scan.WindowWidth = 0.5, -1024, -263.5, 1021
    if syntax := SYNTAXES[number % 3]:
        scan.compress(syntax, generate_instance_uid=False)
    scan.save_as(path, enforce_file_format=True)


def write_forms(share: Dataset, out: Path) -> None:
    (out / "scans").mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(share.digests):
        write_scan(share.folder / image, out / "scans" / Path(image).stem, number)  # with no suffix
    for split, samples in share.splits.items():
        rows = [(Path(s.image).stem, s.question, json.dumps(s.references)) for s in samples]
        with (out / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("image", "question", "answers"), *rows])
        images = [{"bytes": (share.folder / s.image).read_bytes(), "path": None} for s in samples]
        table = {"image": images, "question": [s.question for s in samples], "answers": [s.references for s in samples]}
        parquet.write_table(pyarrow.table(table), out / f"{split}.parquet", row_group_size=100)
    for form, images, suffix in ("jpeg", share.folder, "csv"), ("dicom", "scans", "csv"), ("parquet", ".", "parquet"):
        files = "".join(f'{split} = "{split}.{suffix}"\n' for split in share.splits)
        (out / f"{form}.toml").write_text(SITE.format(json.dumps(str(images))) + files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("radiology", type=Path, help="the folder with images, questions.csv and questions_test.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--images", type=int, default=150, help="in each split")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, lists = options.radiology.resolve(), Path(__file__).resolve().with_name("splits") / "radiology"
    files = {"annotations": data / "questions.csv", "test": data / "questions_test.csv"}
    files |= {"train": lists / "hospital1_train.txt", "val": lists / "val.txt"}
    share = load_dataset(DataSettings(task="vqa", images=data / "images", limit=options.images, **files))
    write_forms(share, options.out)
    print({split: f"{len(share.images(split))} images, {len(s)} questions" for split, s in share.splits.items()})
    scans = {image: load_image(options.out / "scans" / Path(image).stem) for image in share.digests}
    apart = [np.abs(np.asarray(scan, int) - share.open_frames(image)[0]).mean() for image, scan in scans.items()]
    print(
        f"DICOM pixels differ from the JPEG files' by {fmean(apart):.2f} of 255, at most {max(apart):.2f} in an image"
    )
    for form in ("jpeg", "parquet", "dicom"):
        scores = []
        for seed in range(options.seeds):
            overrides = {"seed": seed, "rounds": options.rounds}
            run = fedaim.run(options.out / f"{form}.toml", options.out / f"{form}-{seed}", overrides=overrides)
            scores.append(run["a"]["accuracy"])
        floor = json.loads((options.out / f"{form}-0/metrics.json").read_text())["clients"]["a"]["assessment"]["floor"]
        each = " ".join(f"{score:.1f}" for score in scores)
        print(f"{form:8} no image {floor:.1f}   mean {fmean(scores):.1f}   seeds {each}", flush=True)


if __name__ == "__main__":
    main()
