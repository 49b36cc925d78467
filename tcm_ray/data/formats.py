"""Which kind of file a name or its first bytes stand for, and what to do with the kinds that are not read."""

import re

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|mpo|png|webp|gif|bmp|tiff?|p[bgp]m|jp2|avif|hei[cf])$", re.IGNORECASE)
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.DOTALL)
TIFF_SUFFIX = re.compile(r"\.tiff?$", re.IGNORECASE)
TIFF_START = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TABLE_SUFFIX = re.compile(r"\.(csv|tsv|jsonl|ndjson)$", re.IGNORECASE)
CONTAINER_SUFFIX = re.compile(r"\.(tar|tgz|zip|npz|parquet|tar\.gz|tar\.xz)$", re.IGNORECASE)
DOCUMENT_SUFFIX = re.compile(r"\.(docx|xlsx|pptx|od[tsp]|epub|pages|key|numbers|jar|whl|pth?|ckpt)$", re.IGNORECASE)
_PACKING_SUFFIX = re.compile(r"(\.(tar|tgz|txz|tbz2?|zip|gz|xz|bz2))+$", re.IGNORECASE)
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir"}

LFS_START = b"version https://git-lfs"
LFS_POINTER = "a git-LFS pointer, not the file itself; run `git lfs pull` in the clone"

_EXPORT = "export its images as PNG files or one .npy array"
_UNPACK = "unpack it and pass the folder"
_UNSUPPORTED = (  # first bytes, suffix, what it is and the way out
    (rb".{12,16}\xde\xc0\xef\xbe", "mdb|lmdb", f"an LMDB database; {_EXPORT}"),
    (rb"\x89HDF", "h5|hdf5", f"an HDF5 file; {_EXPORT}"),
    (rb"MATLAB", "mat", f"a MATLAB file; {_EXPORT}"),
    (rb"\x0a\x23\xd7\xce", "rec", f"a RecordIO file; {_EXPORT}"),
    (None, r"tfrecords?(-\d+-of-\d+)?|tfrec", f"a TFRecord file; {_EXPORT}"),
    (rb".{128}DICM", "dcm", "a DICOM file; export it as a 16-bit PNG or TIFF"),
    (rb".{344}n\+1", r"nii(\.gz)?", "a NIfTI volume; export its slices as a TIFF stack"),
    (rb"SIMPLE  =|\x76\x2f\x31\x01", "fits|exr", "a FITS or OpenEXR image; export it as a TIFF"),
    (None, "cr[23]|nef|arw|dng|raf|orf|rw2", "a camera's raw file; develop it to a TIFF or JPEG"),
    (None, "pth?|pkl|pickle", f"a pickle, which is never run; {_EXPORT}"),
    (rb"7z\xbc\xaf", "7z", f"a 7z archive; {_UNPACK}"),
    (rb"Rar!", "rar", f"a RAR archive; {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", "zst", f"compressed with Zstandard; {_UNPACK}"),
    (None, "mp4|mov|avi|mkv|webm", "a video; extract its frames, for instance with ffmpeg"),
    (None, "xlsx?|ods|numbers", "a workbook; if it holds labels, save it as CSV"),
)


def unsupported(name: str, start: bytes) -> str | None:
    """What a file is and how to go on, if it is of a known kind that is not read."""
    for magic, suffix, advice in _UNSUPPORTED:
        if (magic and re.match(magic, start, re.DOTALL)) or re.search(rf"\.({suffix})$", name, re.IGNORECASE):
            return advice
    return None


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or an operating system's own."""
    return name.startswith(".") or name.lower() in _LITTER


def unpacked_name(name: str) -> str:
    """A name without the suffixes of archives and compressions."""
    return _PACKING_SUFFIX.sub("", name)


def archive_class(name: str) -> str | None:
    """The class that an archive's name could be. Numbered parts are not classes, but WordNet ids are."""
    stem = unpacked_name(name.rpartition("/")[2])
    return None if stem[-1:].isdigit() and not re.fullmatch(r"n\d{8}", stem) else stem
