"""Asks the real TuneD what profiles come to.

Usage: oracle.py PACKAGE_ROOT < cases.json > answers.json

A case is {"name", "profiles": {name: text}, "cpus", "sockets", "cpuinfo", "uname"}. Its answer is
{"cmdline", "sysctl"}, or null if TuneD refuses to load it. TuneD's loader, variables, functions,
choice of sections and command line rules all run unchanged. Only its view of the machine is
replaced, so nothing is tuned and no command runs.
"""

import importlib
import json
import logging
import sys
import tempfile
from pathlib import Path

ROOT = Path(sys.argv[1])
sys.path.insert(0, str(ROOT / "usr/lib/python3/dist-packages"))
consts = importlib.import_module("tuned.consts")
profiles = importlib.import_module("tuned.profiles")
Variables = importlib.import_module("tuned.profiles.variables").Variables
Manager = importlib.import_module("tuned.units.manager").Manager
Bootloader = importlib.import_module("tuned.plugins.plugin_bootloader").BootloaderPlugin
commands = importlib.import_module("tuned.utils.commands").commands
logging.disable(logging.CRITICAL)


class PackagedVariables(Variables):
    """Reads variables files from the unpacked package."""

    def add_from_file(self, filename):
        super().add_from_file(str(ROOT / filename.lstrip("/")))


class Recorder:
    """Stands in for the plug-ins, and keeps the sections that TuneD hands them."""

    def __init__(self, sections, kind=None):
        self.sections = sections
        self.kind = kind
        self.plugin = self

    def create(self, kind):
        return Recorder(self.sections, kind)

    def create_instance(self, *arguments):
        self.sections.append((self.kind, arguments[-1]))
        return self

    def ignore(self, *_):
        pass

    init_devices = assign_free_devices = initialize_instance = ignore
    start_processing_events = ignore


def pretend_machine(case):
    def read_file(_, path, *__, **___):
        if path == "/proc/cpuinfo":
            return case["cpuinfo"]
        if path.endswith("physical_package_id"):
            cpu = int(Path(path).parts[-3].removeprefix("cpu"))
            return str(cpu * case["sockets"] // case["cpus"])
        return f"0-{case['cpus'] - 1}\n"

    def execute(_, words, *__, **___):
        if words[0] == "echo" and words[1:2] == ["-n"]:
            return 0, " ".join(words[2:])
        return (0, str(case["cpus"])) if words == ["nproc"] else (1, "")

    commands.read_file = read_file
    commands.execute = execute


def answer(case, scratch):
    pretend_machine(case)
    consts.SYSFS_CPUS_PATH = str(scratch / "cpus")
    for cpu in range(case["cpus"]):
        (scratch / "cpus" / f"cpu{cpu}").mkdir(parents=True)
    for name, text in case["profiles"].items():
        (scratch / "profiles" / name).mkdir(parents=True)
        (scratch / "profiles" / name / "tuned.conf").write_bytes(text.encode())

    variables = PackagedVariables()
    locator = profiles.Locator([str(ROOT / "usr/lib/tuned"), str(scratch / "profiles")])
    loader = profiles.Loader(
        locator, profiles.Factory(), profiles.Merger(), None, variables
    )
    machine = {
        consts.CFG_CPUINFO_STRING: case["cpuinfo"],
        consts.CFG_UNAME_STRING: case["uname"],
    }
    sections = []

    def value(text):
        return variables.expand(commands().unquote(text))

    result = {"cmdline": "", "sysctl": {}}
    try:
        Manager(Recorder(sections), None, 0, Recorder([]), machine).create(
            loader.load(case["name"]).units
        )
        for kind, options in sections:
            if kind == "sysctl":
                result["sysctl"].update(
                    {key: value(text) for key, text in options.items()}
                )
            elif kind == "bootloader":
                line = Bootloader.__new__(Bootloader)._get_effective_options(options)[
                    "cmdline"
                ]
                if line is not None:
                    result["cmdline"] = value(line)
    except profiles.exceptions.InvalidProfileException:
        return None
    return result


def main():
    answers = []
    for case in json.load(sys.stdin):
        with tempfile.TemporaryDirectory() as scratch:
            answers.append(answer(case, Path(scratch)))
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
