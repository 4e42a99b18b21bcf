"""Libraries that go back to change what they wrote, on `Env.open` and on `GFile`."""

import io
import os
import wave
import zipfile

import numpy
import pytest
import soundfile
import tifffile
from PIL import Image

from tests.support.places import IN_PLACE, on
from tfenv import Env, errors, use_env
from tfenv.gfile import GFile

PIXELS = numpy.arange(60_000, dtype="uint16").reshape(3, 100, 200)
SAMPLES = numpy.arange(-20_000, 20_000, dtype="int16")
# soundfile's callbacks swallow every error, and Python then reports them as unraisable.
swallowing = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def write_hdf5(file):
    with pytest.importorskip("h5py").File(file, "w") as hdf5:
        hdf5.create_dataset("pixels", data=PIXELS, compression="gzip")


def check_hdf5(file):
    with pytest.importorskip("h5py").File(file, "r") as hdf5:
        assert numpy.array_equal(hdf5["pixels"], PIXELS)


def write_wave(file):
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        for part in numpy.split(SAMPLES, 4):
            sound.writeframes(part.tobytes())


def check_wave(file):
    with wave.open(file, "rb") as sound:
        assert sound.readframes(sound.getnframes()) == SAMPLES.tobytes()


def write_pillow(file):
    first, *rest = map(Image.fromarray, PIXELS)
    first.save(file, "TIFF", save_all=True, append_images=rest)


def check_tiff(file):
    assert numpy.array_equal(tifffile.imread(file, key=range(3)), PIXELS)


def write_zip(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("one", PIXELS.tobytes())
        archive.writestr("two", b"2")


def check_zip(file):
    with zipfile.ZipFile(file) as archive:
        assert (archive.read("one"), archive.read("two")) == (PIXELS.tobytes(), b"2")


def check_npz(file):
    assert numpy.array_equal(numpy.load(file)["pixels"], PIXELS)


def check_sound(file):
    assert numpy.array_equal(soundfile.read(file, dtype="int16")[0], SAMPLES)


FORMATS = {
    "h5py": (write_hdf5, check_hdf5),
    "wave": (write_wave, check_wave),
    "tifffile": (lambda file: tifffile.imwrite(file, PIXELS, photometric="minisblack"), check_tiff),
    "pillow": (write_pillow, check_tiff),
    "soundfile": (lambda file: soundfile.write(file, SAMPLES, 8000, format="WAV"), check_wave),
    "flac": (lambda file: soundfile.write(file, SAMPLES, 8000, format="FLAC"), check_sound),
    "zipfile": (write_zip, check_zip),
    "savez": (lambda file: numpy.savez(file, pixels=PIXELS), check_npz),
}


def round_trip(env, path, name, opened):
    write, check = FORMATS[name]
    with opened as file:
        write(file)
    check(io.BytesIO(env.read_file(path)))
    with env.open(path, "rb") as file:
        check(file)


@pytest.mark.slow
@on("local", "fake", "sftp", "fake-s3", "s3")
@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_w_plus_works_everywhere(place, name, atomic):
    env, path = place[0], f"{place[1]}/f"
    round_trip(env, path, name, env.open(path, "w+b", atomic=atomic))


@on(*IN_PLACE)
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"pillow"}))  # Pillow reads back.
def test_a_plain_writer_works_in_place(place, name):
    env, path = place[0], f"{place[1]}/f"
    round_trip(env, path, name, env.open(path, "wb"))


@swallowing
@on("fake-s3", "s3")
@pytest.mark.parametrize("name", ["wave", "soundfile", "flac"])
def test_a_plain_writer_on_a_store_publishes_no_damaged_file(place, name):
    env, path = place[0], f"{place[1]}/f"
    with pytest.raises((errors.UnimplementedError, AssertionError), match=r"w\+b"):
        round_trip(env, path, name, env.open(path, "wb"))
    assert not env.file_exists(path)


@on("local", "fake", "fake-s3", "s3")
def test_h5py_and_zipfile_add_to_a_file(place):
    h5py, (env, root) = pytest.importorskip("h5py"), place
    for name in ("h5py", "zipfile"):
        round_trip(env, f"{root}/{name}", name, env.open(f"{root}/{name}", "w+b"))
    with env.open(f"{root}/h5py", "r+b") as file, h5py.File(file, "r+") as hdf5:
        hdf5["more"] = [1, 2]
    with env.open(f"{root}/zipfile", "r+b") as file, zipfile.ZipFile(file, "a") as archive:
        archive.writestr("more", b"3")
    check_hdf5(env.open(f"{root}/h5py", "rb"))
    check_zip(env.open(f"{root}/zipfile", "rb"))
    assert list(h5py.File(env.open(f"{root}/h5py", "rb"))["more"]) == [1, 2]
    assert zipfile.ZipFile(env.open(f"{root}/zipfile", "rb")).read("more") == b"3"


@on("fake", "fake-s3")
@pytest.mark.parametrize("name", ["h5py", "wave"])
def test_a_fault_reaches_the_caller_as_an_os_error(place, name):
    env, path = place[0], f"{place[1]}/f"
    # h5py crashes the interpreter if a write to any file object fails, so its close fails here.
    env.faults.add("close" if name == "h5py" else "write", path, nth=1)
    with pytest.raises(OSError, match="Input/output error"):
        round_trip(env, path, name, env.open(path, "w+b", atomic=True))
    assert env.get_children(place[1]) == []
    round_trip(env, path, name, env.open(path, "w+b"))
    env.faults.add("read", path)
    with pytest.raises(OSError, match="Input/output error"):
        FORMATS[name][1](env.open(path, "rb"))


@on("local", "fake-s3")
@pytest.mark.parametrize("name", ["soundfile", "flac", "wave", "zipfile", "savez"])
def test_gfile_in_w_plus_is_whole(place, name):
    env, path = place[0], f"{place[1]}/f"
    with use_env(env):
        round_trip(env, path, name, GFile(path, "w+b"))


@swallowing
@on("local", "fake-s3")
@pytest.mark.parametrize("name", ["soundfile", "flac"])
def test_gfile_that_is_only_written_gives_an_error_for_a_damaged_file(place, name):
    env, path = place[0], f"{place[1]}/f"
    with use_env(env), pytest.raises((PermissionError, AssertionError), match=r"w\+b"):
        round_trip(env, path, name, GFile(path, "wb"))
    assert env.file_exists(path) == (not path.startswith("s3://"))


@swallowing
@pytest.mark.parametrize("form", ["WAV", "FLAC"])
@pytest.mark.parametrize("opener", ["env", "view", "gfile"])
def test_soundfile_cannot_take_a_failed_read_for_the_end(fake_env, form, opener):
    path = "s3://bucket/noise"
    with fake_env.open(path, "w+b") as file:
        soundfile.write(file, numpy.random.default_rng(0).random(100_000), 8000, format=form)
    opens = {"env": fake_env.open, "view": fake_env.as_fsspec("s3").open, "gfile": GFile}
    file = opens[opener](path, "rb")
    with soundfile.SoundFile(file) as sound:
        fake_env.faults.add("read", path, times=1)
        with pytest.raises(soundfile.LibsndfileError):
            sound.read()
    with pytest.raises(OSError, match="Input/output error"):
        file.close()


@swallowing
def test_soundfile_cannot_take_a_failed_read_of_a_real_disk_for_the_end(tmp_path):
    soundfile.write(tmp_path / "f.wav", SAMPLES, 8000)
    file = Env().open(tmp_path / "f.wav", "rb", buffering=0)
    with soundfile.SoundFile(file) as sound, open(tmp_path / "f.wav", "ab") as unreadable:
        unreadable.seek(file.tell())
        os.dup2(unreadable.fileno(), file.fileno())
        with pytest.raises(soundfile.LibsndfileError):
            sound.read()
    with pytest.raises(OSError, match="Bad file descriptor"):
        file.close()
