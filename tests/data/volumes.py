"""Writes one volume in each format. Its axes are z (to the head), y (to the back) and x (to the patient's left)."""

import random

import numpy as np

from tests.data.sites import write_scan

SPACING = np.array([3.0, 0.8, 0.7])
SLOPE, INTERCEPT = 2, -1000


def voxels(shape=(7, 10, 12), seed=0):
    return np.random.default_rng(seed).integers(0, 2000, shape, dtype=np.uint16)


def rearranged(volume, axes, flips, spacing=SPACING):
    """The array with its axes in another order and direction, and the step in (x, y, z) along each."""
    steps = (np.eye(3)[::-1] * spacing[:, None])[list(axes)] * np.where(flips, -1, 1)[:, None]
    return np.ascontiguousarray(np.flip(volume.transpose(axes), np.flatnonzero(flips))), steps


def _plane(steps):
    sizes = np.linalg.norm(steps, axis=1)
    cosines = [*(steps[2] / sizes[2]), *(steps[1] / sizes[1])]
    return {"ImageOrientationPatient": cosines}, {"PixelSpacing": [round(size, 6) for size in sizes[1:]]}


def write_series(folder, array, steps, series="1.2.9", **tags):
    """Neither the names nor the instance numbers tell the order."""
    names = random.Random(0).sample(range(100, 999), len(array))
    for k, (name, pixels) in enumerate(zip(names, array, strict=True)):
        position, (plane, measures) = [round(x, 4) for x in k * steps[0] + 5], _plane(steps)
        own = {"ImagePositionPatient": position, "InstanceNumber": name, "SeriesInstanceUID": series}
        rescaling = {"RescaleSlope": SLOPE, "RescaleIntercept": INTERCEPT}
        write_scan(folder / f"IM{name}", pixels, **own | plane | measures | rescaling | tags)
    return [folder / f"IM{name}" for name in names]


def write_multiframe(path, array, steps):
    import pydicom

    def groups(**sequences):
        group = pydicom.Dataset()
        for name, tags in sequences.items():
            (item := pydicom.Dataset()).update(tags)
            setattr(group, name, [item])
        return group

    order, (plane, measures) = random.Random(1).sample(range(len(array)), len(array)), _plane(steps)
    rescaling = {"RescaleSlope": SLOPE, "RescaleIntercept": INTERCEPT}
    shared = groups(
        PlaneOrientationSequence=plane, PixelMeasuresSequence=measures, PixelValueTransformationSequence=rescaling
    )
    each = [groups(PlanePositionSequence={"ImagePositionPatient": [round(x, 4) for x in k * steps[0]]}) for k in order]
    return write_scan(
        path, array[order], SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=each
    )


def write_nifti(path, array, steps):
    import nibabel

    affine = np.eye(4)
    affine[:3, :3] = (steps * [-1, -1, 1]).T
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.astype(np.int16) * SLOPE + INTERCEPT, affine), path)
    return path


def write_video(path, levels, size=(32, 16), rotation=0):
    """Each frame is one grey level."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as video:
        stream = video.add_stream({".webm": "libvpx", ".ts": "mpeg2video"}.get(path.suffix, "mpeg4"), rate=25)
        stream.width, stream.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        video.start_encoding()
        for level in levels:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), level, np.uint8))))
        video.mux(stream.encode())
    return path
