import os
import shutil
import subprocess
import zipfile

import vitladder
from conftest import (
    ROOT,
    copy_source_tree,
    create_image_folder,
    make_tiny_argv,
    run_python,
)
from vitladder.runs import source_hash


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    copy_source_tree(source)
    (source / "console.py").write_text("raise SystemExit('a fork\\'s module was shipped')")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for kind in ("sdist", "wheel"):  # the wheel is built from the source distribution
        built = run_python(
            "-c", f"import setuptools.build_meta as m; m.build_{kind}('..')", cwd=source
        )
        assert built.returncode == 0, built.stderr
        [sdist] = tmp_path.glob("*.tar.gz")
        subprocess.run(["tar", "xf", sdist], check=True)
        source = tmp_path / sdist.name.removesuffix(".tar.gz")
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"vitladder"}
        shipped = [name for name in archive.namelist() if name.startswith("vitladder/")]
    assert all(name.endswith(".py") and "test" not in name for name in shipped)
    installed = run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel
    )
    assert installed.returncode == 0, installed.stderr

    modules = ", ".join(name[:-3].replace("/", ".").removesuffix(".__init__") for name in shipped)
    imported = run_python("-c", f"import {modules}", cwd=site)
    assert imported.returncode == 0, imported.stderr

    photos = create_image_folder(work / "photos")
    for name in ("data", "train", "runs", "vit", "settings"):
        (work / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")
    for command, argv, expected in [
        ("train", make_tiny_argv("--out run"), "test accuracy"),
        ("predict", ["run", photos / "red/0.png"], "0.png: "),
        ("report", ["run"], "| accuracy, % |"),
    ]:
        process = subprocess.run(
            [site / f"bin/vitladder-{command}", *argv], cwd=work, capture_output=True, text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(work)])},
        )  # fmt: skip
        assert process.returncode == 0 and expected in process.stdout, process.stderr


def test_in_a_checkout_a_module_is_loaded_once_under_both_of_its_names():
    script = "from vitladder import vit as a; import vit, mix; from vitladder import mix as b"
    assert (
        run_python("-c", f"{script}; print(a is vit, b is mix)", cwd=ROOT).stdout == "True True\n"
    )


def test_no_attribute_of_the_package_runs_a_development_script():
    assert not any(hasattr(vitladder, name) for name in ("setup", "conftest", "bench", "absent"))


LAYERS = [  # a module imports only from its own layer and from those below it
    {"train", "predict", "report", "fixes"},
    {"reporting"},
    {"training"},
    {"classifier"},
    {"runs", "data"},
    {"runtime"},
    {"settings", "console", "files"},
    {"vit", "resnet", "crossvit", "modern", "augment", "mix", "optim", "muon", "short_attention"},
]


def test_imports_point_one_way():
    depths = {name: depth for depth, names in enumerate(LAYERS) for name in names}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("vitladder/**/*.py")]:
        name = path.relative_to(ROOT).as_posix().removeprefix("vitladder/")
        depth = depths.get(name.split("/")[0].removesuffix(".py"), 0)
        for imported in source_hash.hash_sources([path], ROOT, ROOT / "vitladder") if depth else []:
            part = imported.removeprefix("vitladder/").split("/")[0].removesuffix(".py")
            assert part == "__init__" or depths[part] >= depth, f"{name} imports {imported}"
