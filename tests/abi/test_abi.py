"""abi.py passes additions and fails breaks, on libraries of empty functions from edited headers."""

import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import abi

GROWTH = ("} kintsu_stats;", "uint64_t later;\n} kintsu_stats;")
FUNCTION = "KINTSU_API kintsu_status kintsu_check(void);"

ADDITIONS = (
    GROWTH,
    ("} kintsu_gradients;", "struct { char text[3]; } later;\n} kintsu_gradients;"),
    ("} kintsu_oom;", "int later;\n} kintsu_oom;"),
    (FUNCTION, FUNCTION + "\nKINTSU_API int kintsu_later(int x);"),
    ("\n} kintsu_status;", ", KINTSU_ERR_LATER = 1000\n} kintsu_status;"),
    ("uint32_t unused;", "uint32_t now_in_use;"),
)

# The edits, and a name that the complaint must have.
BREAKS = (
    ([(FUNCTION, "")], "kintsu_check"),
    ([("kintsu_reserve(int device, size_t", "kintsu_reserve(int device, int")], "kintsu_reserve"),
    ([("uint64_t frees;", "uint64_t early, frees;")], "kintsu_stats"),
    ([("uint64_t event_records;", "")], "event_records"),
    ([("uint64_t rows, width;", "uint64_t width, rows;")], "kintsu_gradients"),
    ([GROWTH, ("uint64_t frees;", "double frees;")], "frees"),
    ([GROWTH, ("uint64_t event_records;", "uint64_t early, event_records;")], "event_records"),
    ([("} kintsu_sheet;", "uint64_t later;\n} kintsu_sheet;")], "kintsu_sheet"),
    ([("} kintsu_operand;", "uint64_t later;\n} kintsu_operand;")], "kintsu_operand"),
    (
        [("(const kintsu_range *range, void", "(int first, const kintsu_range *range, void")],
        "visitor",
    ),
    ([("KINTSU_ERR_BUSY = 8", "KINTSU_ERR_BUSY = 80")], "KINTSU_ERR_BUSY"),
    ([("KINTSU_REQUEST_ASYNC = 1", "KINTSU_REQUEST_ASYNC = 8")], "KINTSU_REQUEST_ASYNC"),
    ([("KINTSU_DEVICE_CPU (-2)", "KINTSU_DEVICE_CPU (-3)")], "KINTSU_DEVICE_CPU"),
)


def build(folder, name, headers, *flags):
    source = ""
    for header in headers:
        text = (folder / "include/kintsu" / header).read_text()
        source += f"#include <kintsu/{header}>\n"
        source += "".join(f"{each} {{}}\n" for each in re.findall(r"\n(KINTSU_API [^;]+);", text))
    (folder / f"{name}.c").write_text(source)
    words = ["cc", "-g", "-shared", "-fPIC", "-Iinclude", f"{name}.c", "-o", f"{name}.so"]
    soname = "-Wl,-soname," + abi.recorded(name).get("soname")
    subprocess.run([*words, soname, *flags], cwd=folder, check=True)


def breaks_after(edits, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        include = shutil.copytree(abi.INCLUDE, folder / "include")
        for old, new in edits:
            paths = [include / "kintsu" / header for header in abi.HEADERS]
            path = next(path for path in paths if old in path.read_text())
            path.write_text(path.read_text().replace(old, new, 1))
        build(folder, "libkintsu", abi.HEADERS[:2], *flags)
        build(folder, "libkintsu_attribution", abi.HEADERS[2:], *flags)
        return abi.breaks(folder, include)


class Check(unittest.TestCase):
    def test_additions_pass(self):
        self.assertEqual(breaks_after(ADDITIONS), "")

    def test_each_break_fails(self):
        for edits, name in BREAKS:
            with self.subTest(edits):
                self.assertIn(name, breaks_after(edits))

    def test_another_soname_fails(self):
        self.assertIn("SONAME", breaks_after((), "-Wl,-soname,libother.so.9"))

    def test_a_library_without_types_is_refused(self):
        with self.assertRaisesRegex(SystemExit, "no debug information"):
            breaks_after((), "-g0")


if __name__ == "__main__":
    unittest.main()
