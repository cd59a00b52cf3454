import pytest

from fedaim.data.demo import write_demo


@pytest.fixture(scope="session")
def clinics(tmp_path_factory):
    """Three small VQA sites, which need no Java. Do not change their files."""
    file = write_demo(tmp_path_factory.mktemp("clinics"), dict.fromkeys("abc", "vqa"), scene_count=20)
    file.write_text(file.read_text().replace('topology = "ftl"', 'topology = "hfl"'))
    return file
