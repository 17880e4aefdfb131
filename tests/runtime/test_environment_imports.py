"""Reading requirements.txt and environment.yaml."""

import pytest

from strata.environments.dependencies import preview_environment_yaml, preview_requirements
from strata.environments.environment import SyncError
from tests.support.packages import project, write_project


def test_requirements_as_people_save_them(tmp_path):
    write_project(tmp_path, "Pandas>=2", "six", "numpy<2")
    text = (
        "\ufeff# Pinned\r\n\r\npandas >= 2  # why\r\nnumpy==2.1 \\\r\n  --hash=sha256:00\r\n"
        "--index-url https://me:secret@index.invalid\r\nrich[jupyter]; python_version > '3'\r\n"
        "pandas>=2\r\n-e git+https://host.invalid/tool#egg=tool"
    )
    preview = preview_requirements(project(tmp_path), text)
    assert preview.requirements == [
        "pandas>=2",
        "numpy==2.1",
        'rich[jupyter]; python_version > "3"',
        "tool @ git+https://host.invalid/tool#egg=tool",
    ]
    assert [each.name for each in preview.unchanged] == ["Pandas"]
    assert [each.name for each in preview.additions] == ["numpy", "rich", "tool"]
    assert [each.name for each in preview.removals] == ["six", "numpy"]
    assert len(preview.warnings) == 1 and "secret" not in preview.warnings[0]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("numpy", ["numpy"]),
        ("numpy=1.20", ["numpy==1.20.*"]),
        ("numpy 1.20.*", ["numpy==1.20.*"]),
        ("numpy=1.26.4=py311h64a7726_0", ["numpy==1.26.4.*"]),
        ("conda-forge::numpy >=1.2,<2", ["numpy<2,>=1.2"]),
        ("pytorch==2.1", ["torch==2.1"]),
        ("python=3.10", []),
        ("libgcc-ng=13", []),
        ("pip: [rich>=13]", ["rich>=13"]),
    ],
)
def test_conda_packages(spec, expected):
    preview = preview_environment_yaml(None, f"dependencies:\n  - pip\n  - {spec}\n")
    assert preview.requirements == expected
    assert bool(preview.warnings) == (not expected)


@pytest.mark.parametrize(
    ("read", "text", "start"),
    [
        (preview_requirements, "six\n\nnot a requirement", "requirements.txt:3: "),
        (preview_requirements, "-r other.txt", "requirements.txt:1: "),
        (preview_requirements, "six;" + "(" * 100_000, "requirements.txt:1: "),
        (preview_environment_yaml, "dependencies:\n  - a\n - b", "environment.yaml:3: "),
        (preview_environment_yaml, "dependencies:\n  - [a]", "environment.yaml:2: "),
        (preview_environment_yaml, "[" * 1000, "environment.yaml"),
        (preview_environment_yaml, "", "environment.yaml: "),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_files_name_their_line(read, text, start):
    with pytest.raises(SyncError) as raised:
        read(None, text)
    assert str(raised.value).startswith(start)
