"""Throwaway Python environments and git repositories, for installing the pack as users do."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from sandbox.locations import ROOT


def output_of(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def project_files():
    """What a commit of the working tree would hold."""
    names = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def left_out_of_registry(folder):
    """comfy-cli reads .comfyignore as git reads .gitignore."""
    listing = ["ls-files", "-z", "--cached", "--others", "--ignored", "--exclude-from=.comfyignore"]
    return output_of("git", *listing, cwd=folder).split("\0")[:-1]


def commit_project(repository):
    for name in project_files():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "The working tree"]):
        output_of("git", *words, cwd=repository)
    return repository


class Environment:
    """A virtual environment whose pip reaches no index. With `inherit` it also sees the packages of this one."""

    def __init__(self, folder, *, inherit, options=()):
        output_of(sys.executable, "-m", "venv", *(["--without-pip"] if inherit else []), *options, folder)
        self.folder = folder
        self.scripts = folder / Path(sysconfig.get_path("scripts")).name
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables.update(PIP_NO_INDEX="1", UV_OFFLINE="1", PYTHONUTF8="1")
        self.site = Path(self.python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        if inherit:
            (self.site / "inherited.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")

    def run(self, program, *words, **variables):
        return output_of(self.scripts / program, *words, cwd=self.folder, env={**self.variables, **variables})

    def python(self, *words, **variables):
        return self.run("python", *words, **variables)

    def own_packages(self):
        """Those that were installed here, as name-version."""
        return {path.name.removesuffix(".dist-info") for path in self.site.glob("*.dist-info")}
