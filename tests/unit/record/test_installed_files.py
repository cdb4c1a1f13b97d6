"""Which files are a library's, and which beside them are the user's."""

import json
import os

import pytest
from installing import install_into

from detaudit.record.frames import Frames


def is_user(path):
    return Frames().is_user(str(path))


@pytest.mark.parametrize("target", [".", "vendor"])
def test_only_the_listed_files_are_the_librarys(tmp_path, target):
    folder = tmp_path / target
    install_into(folder, {"lib/deep/ops.py": "", "space/theirs.py": "", "single.py": ""})
    own = [folder / "train.py", folder / "space/mine.py", folder / "lib/added.py"]
    for path in own:
        path.touch()
    assert all(map(is_user, own))
    assert not any(is_user(folder / name) for name in ("lib/deep/ops.py", "space/theirs.py", "single.py"))


def test_a_file_of_the_users_with_a_listed_name_stays_the_users(tmp_path):
    install_into(tmp_path, {"utils.py": "a = 1", "lib.py": "a = 1"})
    (tmp_path / "utils.py").write_text("b = 2")
    assert is_user(tmp_path / "utils.py") and not is_user(tmp_path / "lib.py")


@pytest.mark.parametrize(("target", "users"), [(".", True), ("vendor", False)])
def test_a_project_that_is_installed_over_itself_is_the_users(tmp_path, target, users):
    metadata = install_into(tmp_path / target, {"net.py": ""})
    (metadata / "direct_url.json").write_text(json.dumps({"url": tmp_path.as_uri(), "dir_info": {}}))
    assert is_user(tmp_path / target / "net.py") == users


@pytest.mark.parametrize(
    ("listing", "entry", "users"), [("SOURCES.txt", "net.py", True), ("installed-files.txt", "../net.py", False)]
)
def test_an_egg_info_counts_only_if_an_installer_wrote_it(tmp_path, listing, entry, users):
    (tmp_path / "net.py").touch()
    (tmp_path / "net.egg-info").mkdir()
    (tmp_path / "net.egg-info" / listing).write_text(f"{entry}\n")
    assert is_user(tmp_path / "net.py") == users


def test_an_editable_install_is_the_users(tmp_path):
    install_into(tmp_path, {"__editable___net_finder.py": "", "__editable__.net.pth": str(tmp_path)})
    (tmp_path / "net.py").touch()
    assert is_user(tmp_path / "net.py") and not is_user(tmp_path / "__editable___net_finder.py")


def test_links_are_followed(tmp_path):
    install_into(tmp_path / "store", {"lib/ops.py": ""})
    (tmp_path / "source").mkdir()
    (tmp_path / "source/ops.py").touch()
    (tmp_path / "lib").symlink_to("store/lib")
    (tmp_path / "mine").symlink_to("source")
    assert not is_user(tmp_path / "lib/ops.py") and is_user(tmp_path / "mine/ops.py")


def test_a_library_that_the_program_installs_is_noticed(tmp_path):
    (tmp_path / "train.py").touch()
    os.utime(tmp_path, (0, 0))
    assert is_user(tmp_path / "train.py")
    install_into(tmp_path, {"lib.py": ""})
    assert not is_user(tmp_path / "lib.py")


def test_broken_metadata_hides_no_other(tmp_path):
    (tmp_path / "empty.dist-info").mkdir()
    (tmp_path / "file.egg-info").touch()
    broken = install_into(tmp_path, {}, "broken")
    (broken / "RECORD").write_bytes(b'\xff\0"\n\n')
    (broken / "direct_url.json").write_text("[]")
    install_into(tmp_path, {"lib.py": ""})
    assert is_user(tmp_path / "train.py") and not is_user(tmp_path / "lib.py")
