import shutil
import tarfile
import zipfile

import pytest

import atrpp_jax
from atrpp_jax import InputError
from experiments import EXAMPLE_MODEL, EXAMPLE_RESULTS


@pytest.mark.parametrize(("kind", "name"), [("zip", "Results (1).ZIP"), ("gztar", "results.tgz")])
@pytest.mark.parametrize("inside", [".", "results"])
def test_an_archive_loads_as_its_folder_does(tmp_path, kind, name, inside):
    root = EXAMPLE_RESULTS if inside == "." else EXAMPLE_RESULTS.parent
    shutil.move(shutil.make_archive(str(tmp_path / "made"), kind, root, inside), tmp_path / name)
    results, expected = atrpp_jax.load(tmp_path / name), atrpp_jax.load(EXAMPLE_RESULTS)
    assert results.table.equals(expected.table) and results.curves.equals(expected.curves)
    assert results.references().keys() == expected.references().keys()


def test_every_workdir_in_an_archive_is_found(tmp_path):
    with tarfile.open(tmp_path / "runs.tar", "w") as archive:
        archive.add(EXAMPLE_RESULTS, "home/runs/one")
        archive.add(EXAMPLE_MODEL.parents[1], "home/runs/two")
    assert len(atrpp_jax.load(tmp_path / "runs.tar")) == 7


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_is_cut_short_empty_or_missing_is_named(tmp_path, kind):
    path = tmp_path / shutil.make_archive(str(tmp_path / "made"), kind, EXAMPLE_RESULTS)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(InputError, match="damaged or cut short"):
        atrpp_jax.load(path)
    shutil.make_archive(str(tmp_path / "made"), kind, EXAMPLE_MODEL / "checkpoints")
    with pytest.raises(InputError, match="holds no workdir"):
        atrpp_jax.load(path)
    path.unlink()
    with pytest.raises(InputError, match="no such file"):
        atrpp_jax.load(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, header: data[:header],
        lambda data, header: data[: header + 100],
        lambda data, header: data[:header] + b"?" + data[header + 1 :],
        lambda data, header: data[:header] + bytes(512) + data[header + 512 :],
    ],
    ids=["cut before", "cut within", "garbled", "zeroed"],
)
def test_a_tar_file_that_breaks_off_at_a_header_is_refused(tmp_path, damage):
    path = tmp_path / "run.tar"
    with tarfile.open(path, "w") as archive:
        archive.add(EXAMPLE_RESULTS / "trials", "trials")
    with tarfile.open(path) as archive:
        *_, last_trial = (member for member in archive if member.isdir())
    path.write_bytes(damage(path.read_bytes(), last_trial.offset))
    with pytest.raises(InputError, match="damaged or cut short"):
        atrpp_jax.load(path)


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("place", [0.5, 0.9999])
def test_a_flipped_byte_in_a_compressed_tar_file_is_noticed(tmp_path, compression, place):
    path = tmp_path / f"run.tar.{compression}"
    with tarfile.open(path, f"w:{compression}") as archive:
        archive.add(min(EXAMPLE_RESULTS.glob("trials/*")), "trials/one")
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged or cut short"):
        atrpp_jax.load(path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("flag_bits", 1, "needs a password"), ("compress_type", 9, "compression method")],
)
def test_a_zip_file_that_python_cannot_unpack_gets_the_cause(tmp_path, field, value, message):
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        archive.writestr("trials/one/trial.json", "{}")
        setattr(archive.infolist()[0], field, value)
    with pytest.raises(InputError, match=message):
        atrpp_jax.load(tmp_path / "run.zip")


def test_a_link_out_of_a_tar_file_is_named(tmp_path):
    (tmp_path / "latest").symlink_to(tmp_path / "elsewhere")
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(tmp_path / "latest", "latest")
    with pytest.raises(InputError, match=r"'latest' in it .* leads out"):
        atrpp_jax.load(tmp_path / "run.tar")
